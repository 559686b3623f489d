"""Compile and link with the Zig toolchain from PyPI, so that a build needs no system compiler."""

import errno
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import ziglang

from precast.runtime.errors import PrecastError


@functools.cache
def compile_c(source: Path, triple: str, cpu: str = "generic") -> bytes:
    """Return the object file for a C file that needs no system headers."""
    headers = Path(ziglang.__file__).parent / "lib" / "include"
    flags = ["-target", triple, "-std=c11", "-O2", "-fPIC", "-ffreestanding", "-nostdinc", "-isystem", str(headers)]
    flags += ["-mno-outline-atomics"] if triple.startswith("aarch64") else []  # they would need libgcc
    flags += [] if cpu == "generic" else [f"-march={cpu}"]
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "compiled.o")
        _zig("clang", *flags, "-fno-math-errno", "-c", str(source), "-o", str(output))
        return output.read_bytes()


def link(library: str | Path, objects: Sequence[str | Path], aliases: Mapping[str, str] | None = None) -> None:
    """Link a shared library whose own calls bind to its own functions, whatever else the process has loaded.

    Each of `aliases` becomes another name for its value, in place of any definition of its own.
    """
    flags = ["-shared", "-Bsymbolic-functions", "--strip-all"]
    flags += [f"--defsym={alias}={symbol}" for alias, symbol in sorted((aliases or {}).items())]
    _zig("ld.lld", *flags, "-o", str(library), *map(str, objects))


def link_code_object(output: Path, relocatable: Path) -> None:
    """Link AMD GPU kernels, refusing undefined symbols, since nothing resolves them at load."""
    _zig("ld.lld", "-shared", "--no-undefined", "-o", str(output), str(relocatable))


@contextmanager
def hiding(*warnings: str) -> Iterator[None]:
    """Drop the lines of standard error that contain these warnings, which TVM's C++ cannot be told to omit."""
    original = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as held:
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            held.seek(0)
            sys.stderr.writelines(line for line in held if not any(warning in line for warning in warnings))


def _zig(*arguments: str) -> None:
    result = subprocess.run([Path(ziglang.__file__).parent / "zig", *arguments], capture_output=True, text=True)
    if os.strerror(errno.ENOSPC) in result.stderr:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if result.returncode:
        cause = result.stderr.strip() or f"exit status {result.returncode}"
        raise PrecastError(f"zig {arguments[0]} failed: {cause}. Check the free disk space and the ziglang package.")
