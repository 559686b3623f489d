"""Tell a waiting user what a build is doing."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from precast.runtime.progress_bar import Bar, progress_bar

Item = TypeVar("Item")


class Progress:
    """Bars on a terminal, one line a stage in a log, and silence unless `visible`. Notes are kept either way."""

    def __init__(self, visible: bool) -> None:
        self.visible = visible
        self.notes: list[str] = []
        self.counts: dict[str, dict[str, int]] = {}

    def note(self, text: str) -> None:
        """Something that the user should know, and that the plan's report keeps."""
        if text not in self.notes:
            self.notes.append(text)
            self.say(f"note: {text}")

    def count(self, stage: str, *, reused: bool) -> None:
        """Tally one result of a cached stage."""
        self.counts.setdefault(stage, {"reused": 0, "built": 0})["reused" if reused else "built"] += 1

    def say_counts(self) -> None:
        """What the cache saved."""
        for stage, counts in self.counts.items():
            self.say(f"{stage.capitalize()}: {counts['reused']} reused, {counts['built']} built.")

    def say(self, text: str) -> None:
        """A line on standard error."""
        if self.visible:
            print(text, file=sys.stderr)

    @contextmanager
    def bar(self, title: str, total: int) -> Iterator[Bar]:
        """A bar to `update`."""
        if not sys.stderr.isatty():
            self.say(title)
        with progress_bar(title, total, visible=self.visible) as bar:
            yield bar

    def track(self, title: str, items: Sequence[Item]) -> Iterable[Item]:
        """`items`, under a bar."""
        with self.bar(title, len(items)) as bar:
            for item in items:
                yield item
                bar.update()
