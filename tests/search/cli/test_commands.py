"""Logging and error handling that all commands share."""

import logging
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from layers.errors import ExecutionError, GraphError, InputError, StorageError
from search.cli import app, commands
from search.system.logs import is_logging_to_stderr

FALLBACK_MESSAGE = "Falling back for layer \x1b[2J"
LONG_COMMANDS = {
    "run": ["study.yaml"],
    "check": ["study.yaml"],
    "train": ["run", "--trial", "1"],
    "export": ["run", "--to", "exported"],
    "predict": ["exported", "photo.jpg"],
    "bench": ["run"],
}


def invoke_with_fallback(monkeypatch, command, before=(), after=()):
    """Invoke `command` with an implementation that logs one record and fails."""

    def log_and_fail(*_, **__):
        logging.getLogger("layers.lowering").info(FALLBACK_MESSAGE)
        raise InputError("stop")

    monkeypatch.setattr(f"search.{command}", log_and_fail)
    result = CliRunner().invoke(app, [*before, command, *LONG_COMMANDS[command], *after])
    assert isinstance(result.exception, InputError), result.output
    return result


@pytest.mark.parametrize("command", LONG_COMMANDS)
@pytest.mark.parametrize(("before", "after"), [(["--verbose"], []), ([], ["--verbose"]), (["-v"], ["-v"])])
def test_verbose_prints_each_record_once_to_stderr(monkeypatch, command, before, after):
    result = invoke_with_fallback(monkeypatch, command, before, after)
    assert result.stderr.count("INFO layers.lowering: Falling back for layer \\x1b[2J") == 1
    assert not result.stdout
    assert not is_logging_to_stderr()


def test_records_are_not_printed_without_verbose(monkeypatch):
    assert "Falling back" not in invoke_with_fallback(monkeypatch, "check").output


def run_main_with_error(monkeypatch, error):
    def fail():
        raise error

    monkeypatch.setattr(commands, "app", fail)
    monkeypatch.setattr(commands, "reduce_gc_frequency", lambda: None)
    commands.main()


@pytest.mark.parametrize("error_type", [InputError, GraphError, StorageError, ExecutionError, PermissionError])
def test_an_expected_error_exits_with_its_escaped_message(monkeypatch, error_type):
    with pytest.raises(SystemExit) as raised:
        run_main_with_error(monkeypatch, error_type("no \x1b[2J"))
    assert raised.value.code == "no \\x1b[2J"


@pytest.mark.parametrize("error_type", [ValueError, KeyError, RuntimeError])
def test_any_other_error_keeps_its_traceback(monkeypatch, error_type):
    with pytest.raises(error_type):
        run_main_with_error(monkeypatch, error_type("a bug"))


def test_start_up_imports_no_heavy_library():
    code = "import sys, search.cli; print(*{'layers', 'numpy', 'pydantic', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
