"""Runs the export's check in the test's process, which saves importing torch again."""

import io
import subprocess
from contextlib import redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

from search.deployment import exporter, verification


def patch_check_process():
    def run_check(command, input, **_):
        with patch("sys.stdin", io.StringIO(input)), redirect_stdout(io.StringIO()) as output:
            verification.main(*command[command.index("-c") + 2 :])
        return subprocess.CompletedProcess(command, 0, output.getvalue(), "")

    return patch.object(exporter, "subprocess", SimpleNamespace(run=run_check))
