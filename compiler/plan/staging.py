"""Make an output folder appear whole or not at all."""

import ctypes
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from precast.runtime.errors import PlanError

AT_FDCWD = -100
RENAME_EXCHANGE = 2

Foreign = Callable[[Path], list[str]]
"""A function that lists what a folder holds that an earlier run did not write."""


def check_output(output: Path, foreign: Foreign) -> None:
    """Refuse an output whose replacement would lose something."""
    if output.exists() and not output.is_dir():
        raise PlanError(f"{output} is a file. Choose a folder with -o.")
    if output.is_dir() and (names := sorted(foreign(output))):
        listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        raise PlanError(f"{output} holds other files ({listed}), which would be lost. Choose another folder with -o.")
    if output.is_dir() and (output.samefile(Path.cwd()) or output.resolve().is_mount()):
        raise PlanError(f"{output} is the working folder or a mount point, so cannot be replaced. Use a folder in it.")


@contextmanager
def staged(output: Path, foreign: Foreign) -> Iterator[Path]:
    """Yield an empty folder beside `output`, which takes its place if the block succeeds."""
    destination = output.resolve()
    prefix = f".{destination.name}.partial-"
    folder = destination.with_name(prefix + secrets.token_hex(4))
    try:
        check_output(output, foreign)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with _locked(destination.parent):
            _remove_abandoned(destination.parent, prefix)
            folder.mkdir()
            claim = _lock(folder, fcntl.LOCK_EX)
        try:
            yield folder
            for path in (*folder.rglob("*"), folder):
                _flush(path)
            with _locked(destination.parent):
                check_output(output, foreign)
                _swap(folder, destination)
                shutil.rmtree(folder, ignore_errors=True)
        finally:
            os.close(claim)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = error.strerror or str(error)
        remedy = "Free some space there and in the temporary folder" if full else f"Check {error.filename or output}"
        raise PlanError(f"Cannot write {output}: {cause}. {remedy}; nothing was replaced.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def with_scratch(staging: Path) -> Iterator[tuple[Path, Path]]:
    """Yield an empty folder whose content ends up in `staging`, and a scratch folder that is then dropped.

    Scratch files are as large as the model, so they go on the output's disk and are cleared up along with `staging`.
    """
    scratch = staging / ".scratch"
    folder = scratch / "result"
    folder.mkdir(parents=True)
    yield folder, scratch
    for path in list(folder.iterdir()):
        path.rename(staging / path.name)
    shutil.rmtree(scratch)


def _lock(folder: Path, mode: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:
        if mode & fcntl.LOCK_NB:  # a file system without locks: assume that the folder is in use
            os.close(descriptor)
            raise
    return descriptor


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = _lock(folder, fcntl.LOCK_EX)
    try:
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove the folders of builds that were killed. A build holds a lock on its own for as long as it lives."""
    for folder in parent.iterdir():
        if folder.name.startswith(prefix):
            with suppress(OSError):
                os.close(_lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
                shutil.rmtree(folder)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _swap(new: Path, destination: Path) -> None:
    """Put `new` at `destination`, and whatever was there at `new`."""
    if not destination.exists():
        new.rename(destination)
    elif ctypes.CDLL(None).renameat2(AT_FDCWD, bytes(new), AT_FDCWD, bytes(destination), RENAME_EXCHANGE):
        # Some network file systems cannot exchange; there the name is absent for a moment.
        aside = destination.rename(new.with_name(new.name.replace(".partial-", ".previous-")))
        try:
            new.rename(destination)
        except BaseException:
            aside.rename(destination)
            raise
        aside.rename(new)
