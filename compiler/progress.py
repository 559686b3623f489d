"""Tell a waiting user what a build is doing."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from precast.runtime.plan.report import CacheCount
from precast.runtime.progress_bar import Bar, progress_bar

Item = TypeVar("Item")


class Progress:
    """Shows bars on a terminal, one line a stage in a log, and nothing unless `visible`.

    Either way, it keeps the notes and the cache's counts for the plan's report.
    """

    def __init__(self, visible: bool) -> None:
        self.visible = visible
        self.notes: list[str] = []
        self.counts: dict[str, CacheCount] = {}

    def note(self, text: str) -> None:
        """Tell the user something once, and keep it for the plan's report."""
        if text not in self.notes:
            self.notes.append(text)
            self.say(f"note: {text}")

    def count(self, stage: str, *, reused: bool) -> None:
        """Count one result of a cached stage, as reused or as built."""
        before = self.counts.get(stage, CacheCount())
        self.counts[stage] = CacheCount(before.reused + reused, before.built + (not reused))

    def say_counts(self) -> None:
        """Say how much of each stage came from the cache."""
        for stage, count in self.counts.items():
            self.say(f"{stage.capitalize()}: {count.reused} reused, {count.built} built.")

    def say(self, text: str) -> None:
        """Print a line on standard error."""
        if self.visible:
            print(text, file=sys.stderr)

    @contextmanager
    def bar(self, title: str, total: int) -> Iterator[Bar]:
        """Show a bar, which the block updates."""
        if not sys.stderr.isatty():
            self.say(title)
        with progress_bar(title, total, visible=self.visible) as bar:
            yield bar

    def track(self, title: str, items: Sequence[Item]) -> Iterable[Item]:
        """Yield `items`, showing a bar as they are used."""
        with self.bar(title, len(items)) as bar:
            for item in items:
                yield item
                bar.update()
