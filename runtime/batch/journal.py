"""A file of records that is whole whenever its writer is killed, and that a later run takes up."""

import fcntl
import json
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NoReturn

from precast.runtime.batch.records import RECORD_START
from precast.runtime.errors import OptionError

FIELD = "output"


class Journal:
    """Records are appended as they finish, and the file is otherwise only ever replaced whole.

    Opening keeps the replies that are there, and drops errors, which are tried again, and a torn last line.
    A file that holds anything else is refused and left as it is.
    """

    def __init__(self, path: Path, fingerprints: Mapping[int, str], *, private: bool = False) -> None:
        self.path = path if private else path.resolve()
        self.spans: dict[int, tuple[int, int]] = {}  # each line's record, as an offset and a length
        self._name = path
        self._file = self._open(private)
        try:
            self.size = self._load(fingerprints)
            if self.size != sum(length for _, length in self.spans.values()):
                self.compact()
        except BaseException:
            self._file.close()
            raise

    def append(self, line: int, record: bytes) -> None:
        """Hand a record to the operating system, which keeps it even if this process is killed."""
        self._file.write(record)
        self._file.flush()
        self.spans[line] = self.size, len(record)
        self.size += len(record)

    def read(self, line: int) -> bytes:
        """Return the record of a line."""
        offset, length = self.spans[line]
        return os.pread(self._file.fileno(), length, offset).rstrip() + b"\n"

    def compact(self) -> None:
        """Replace the file by one with only the records in `spans`, in the order of their lines."""
        temporary = self.path.with_name(f".{self.path.name}.partial")
        temporary.unlink(missing_ok=True)
        file = os.fdopen(os.open(temporary, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600), "a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            os.fchmod(file.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))
            spans = {line: (file.tell(), file.write(self.read(line))) for line in sorted(self.spans)}
            file.flush()
            os.fsync(file.fileno())
            temporary.replace(self.path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            file.close()
            raise
        self._file.close()
        self._file, self.spans, self.size = file, spans, file.tell()

    def close(self) -> None:
        """Release the file to other runs."""
        self._file.close()

    def _open(self, private: bool) -> BinaryIO:
        if self._name.exists() and not self._name.is_file():
            raise OptionError(f"{self._name} is not a regular file. Name one, or leave --output out.", field=FIELD)
        try:
            flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
            file = os.fdopen(os.open(self.path, flags, 0o600 if private else 0o666), "a+b")
        except OSError as error:
            raise OptionError(f"Cannot write {self._name}: {error.strerror}. Check the path.", field=FIELD) from error
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(file.fileno())
            is_ours = os.path.samestat(status, self.path.stat()) and (not private or status.st_uid == os.getuid())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            file.close()
            raise OptionError(f"Another run is writing {self._name}. Wait for it, or name another file.", field=FIELD)
        return file

    def _load(self, fingerprints: Mapping[int, str]) -> int:
        """Fill `spans`, and return the file's size."""
        self._file.seek(0)
        offset = 0
        for number, text in enumerate(self._file, 1):
            is_torn = not text.endswith(b"\n") and RECORD_START.startswith(text.rstrip(b"\0")[: len(RECORD_START)])
            if text.strip() and not is_torn and (line := self._answered_line(number, text, fingerprints)):
                self.spans[line] = offset, len(text)
            offset += len(text)
        return offset

    def _answered_line(self, number: int, text: bytes, fingerprints: Mapping[int, str]) -> int | None:
        try:
            record = json.loads(text)
            line, fingerprint = int(record["line"]), str(record["fingerprint"])
        except (ValueError, TypeError, KeyError, RecursionError):
            self._refuse(f"holds something other than records of `precast run`, on line {number:,}")
        if record.get("error"):
            return None
        if fingerprint.partition("-")[0] != next(iter(fingerprints.values())).partition("-")[0]:
            self._refuse("holds replies from another plan or other options. To resume, give the same ones")
        if fingerprint != fingerprints.get(line):
            self._refuse(f"holds replies to another input, whose line {line:,} differs. To resume, give that input")
        return line

    def _refuse(self, cause: str) -> NoReturn:
        raise OptionError(f"{self._name} {cause}. To start afresh, remove it or name another file.", field=FIELD)
