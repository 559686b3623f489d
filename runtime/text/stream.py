"""Turn a reply's bytes into text that is safe to show: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Sequence


def unfinished_marker(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that more text could turn into one of `markers`."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


class TextStream:
    """Streamed and plain replies both go through this, so they cannot differ."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop = stop
        self._held = ""
        self.stopped = False

    def push(self, content: bytes, *, last: bool = False) -> str:
        """The text that these bytes release. The `last` push holds nothing back."""
        text = self._held + self._decoder.decode(content, last)
        if found := [start for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = len(text) if last else len(text) - unfinished_marker(text, self._stop)
        self._held = text[safe:]
        return text[:safe]
