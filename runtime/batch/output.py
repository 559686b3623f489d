"""Where records go: to a file that a later run resumes, or to a stream in the order of the input."""

import os
import secrets
import tempfile
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash

from precast.runtime.batch.journal import Journal
from precast.runtime.errors import OptionError

MAX_PRINTED_BYTES = 16 << 20  # of records that are printed and still in the temporary file


class FileOutput:
    """Appends each record as it finishes, and puts them in order once all are there."""

    def __init__(self, path: Path, fingerprints: Mapping[int, str]) -> None:
        self._journal = Journal(path, fingerprints)
        self._count = len(fingerprints)
        self.done = frozenset(self._journal.spans)  # the lines that an earlier run answered

    def write(self, line: int, record: bytes) -> None:
        """Keep the record of a line."""
        self._journal.append(line, record)

    def close(self) -> None:
        """Sort the file if the run is complete."""
        lines = list(self._journal.spans)
        try:
            if len(lines) == self._count and lines != sorted(lines):
                self._journal.compact()
        finally:
            self._journal.close()


class OrderedOutput:
    """Prints records in the order of the input.

    Those that finish early wait in a temporary file named after the run. `close` prints them, and if the process is
    killed first, the same command finds them there.
    """

    def __init__(self, emit: Callable[[bytes], None], fingerprints: Mapping[int, str]) -> None:
        self._emit = emit
        self._unprinted = deque(fingerprints)
        self._printed_bytes = 0
        run = xxhash.xxh3_128_hexdigest(repr(fingerprints).encode())
        try:
            self._journal = Journal(_temporary_path(run), fingerprints, private=True)
        except OptionError:  # the same command is running twice
            self._journal = Journal(_temporary_path(secrets.token_hex(16)), fingerprints, private=True)
        self.done = frozenset(self._journal.spans)

    def write(self, line: int, record: bytes) -> None:
        """Print the record of a line, or keep it until those before it are printed."""
        self._journal.append(line, record)
        while self._unprinted and self._unprinted[0] in self._journal.spans:
            self._print(self._unprinted.popleft())
        if self._printed_bytes > max(MAX_PRINTED_BYTES, self._journal.size // 2):
            self._journal.compact()
            self._printed_bytes = 0

    def close(self) -> None:
        """Print what is finished, in order, without the lines that are not."""
        try:
            for line in sorted(self._journal.spans):
                self._print(line)
            self._journal.path.unlink(missing_ok=True)
        except BrokenPipeError:  # the reader wants no more
            self._journal.path.unlink(missing_ok=True)
            raise
        finally:
            self._journal.close()

    def _print(self, line: int) -> None:
        record = self._journal.read(line)
        del self._journal.spans[line]
        self._printed_bytes += len(record)
        self._emit(record)


def _temporary_path(run: str) -> Path:
    return Path(tempfile.gettempdir()) / f"precast-{os.getuid()}-{run}.jsonl"
