"""Release a reply's text as soon as it cannot be part of a stop string."""

from collections.abc import Sequence


def unfinished_marker(text: str, markers: Sequence[str]) -> int:
    """Return the length of the longest end of `text` that more text could turn into one of `markers`."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


class TextStream:
    """Cuts a reply at its stop string. Streamed and plain replies both go through it, so they cannot differ."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self._stop = stop
        self._held = ""
        self._hidden: set[int] = set()  # places in the held text
        self.matched: str | None = None  # the stop string that has ended it

    def would_stop(self, text: str) -> bool:
        """Return whether this much more text would complete a stop string."""
        return any(stop in self._held + text for stop in self._stop)

    def awaits(self, spelling: str) -> bool:
        """Return whether a stop string holds this spelling of a control token."""
        return bool(spelling) and any(spelling in stop for stop in self._stop)

    def push(self, text: str, *, hidden: str = "", last: bool = False) -> str:
        """Return the text that can now be shown. The `last` push holds nothing back.

        `hidden` follows `text`: it is a control token's spelling, which can match a stop string but is never shown.
        """
        if not self._stop:
            return text
        held = self._held + text + hidden
        if hidden:
            self._hidden.update(range(len(held) - len(hidden), len(held)))
        if found := [(start, stop) for stop in self._stop if (start := held.find(stop)) >= 0]:
            start, self.matched = min(found)
            held = held[:start]
        safe = len(held) if last or self.matched else len(held) - unfinished_marker(held, self._stop)
        released, self._held = held[:safe], held[safe:]
        if self._hidden:
            released = "".join(character for i, character in enumerate(released) if i not in self._hidden)
            self._hidden = {i - safe for i in self._hidden if i >= safe}
        return released
