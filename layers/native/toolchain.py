"""Finds the C compiler driver that links for an architecture, and runs it."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from layers.engine.target import HOST_ARCHITECTURE, Target
from layers.errors import ExecutionError
from layers.native.object_files import ObjectFile, compile_data


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]  # of a C compiler driver, with its leading arguments

    def run_compiler(self, arguments: Sequence[str | Path], directory: Path) -> None:
        """Run the driver in `directory`, and raise ExecutionError with its messages if it fails."""
        try:
            process = subprocess.run(
                [*self.command, *arguments], cwd=directory, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise ExecutionError(f"The C compiler {shlex.join(self.command)} cannot be started: {error}") from None
        if process.returncode:
            raise ExecutionError(f"The C compiler {shlex.join(self.command)} failed:\n{process.stderr.strip()}")

    def link_shared_library(self, objects: Sequence[ObjectFile], path: Path) -> None:
        with TemporaryDirectory(prefix="convsearch-") as directory:
            names = [f"{index}.o" for index in range(len(objects))]
            for name, object_file in zip(names, objects, strict=True):
                Path(directory, name).write_bytes(object_file.content)
            # The start files would add the library's only writable variables.
            options = ["-shared", "-nostartfiles", f"-Wl,-soname,{path.name},-z,relro,-z,now,-z,defs,-Bsymbolic"]
            self.run_compiler([*options, "-o", path.absolute(), *names], Path(directory))


def find_toolchain(target: Target) -> Toolchain:
    """Return a toolchain that has linked a small library for the target's architecture, or raise ExecutionError.

    The candidates are the system's compiler for the host, a GNU cross compiler on the path, and the `cross` extra.
    """
    triple = f"{target.architecture.replace('-', '_')}-linux-gnu"
    is_host = target.architecture == HOST_ARCHITECTURE and sys.platform == "linux"
    names = ["cc", "gcc", "clang"] if is_host else []
    commands = [[path] for name in (*names, f"{triple}-gcc") if (path := shutil.which(name))]
    if is_host and os.environ.get("CC", "").strip():
        program, *arguments = os.environ["CC"].split()
        commands.insert(0, [str(Path(program).absolute()) if os.sep in program else program, *arguments])
    if find_spec("ziglang"):
        commands.append([sys.executable, "-m", "ziglang", "cc", "-target", triple])
    if not commands:
        package = "gcc" if is_host else f"gcc-{triple.replace('_', '-')}"
        raise ExecutionError(
            f"There is no linker for {target.architecture}. Install one with `apt-get install {package}`, "
            "or install ConvSearch with its extra: convsearch[cross]."
        )
    toolchain = Toolchain(tuple(commands[0]))
    with TemporaryDirectory(prefix="convsearch-") as directory:
        toolchain.link_shared_library([compile_data("probe", b"", target)], Path(directory, "libprobe.so"))
    return toolchain
