"""Draw a progress bar on standard error, if that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


class Bar:
    """Counts finished work. Any thread may update it."""

    def __init__(self, advance: Callable[[int], None] = lambda _: None) -> None:
        self._advance = advance

    def update(self, count: int = 1) -> None:
        """Add to the work that is finished."""
        self._advance(count)


@contextlib.contextmanager
def progress_bar(title: str, total: int, *, done: int = 0, visible: bool = True, keep: bool = True) -> Iterator[Bar]:
    """Show a bar, which stays on the screen if `keep`. What is printed to standard error meanwhile goes above it."""
    if not (visible and sys.stderr.isatty()):
        yield Bar()
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description:<28}", markup=False),
        progress.BarColumn(30),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        refresh_per_second=2,  # drawing takes a core from the kernels
        transient=not keep,
        redirect_stdout=False,  # results would end up on standard error
    ) as drawn:
        task = drawn.add_task(title, total=total, completed=done)
        yield Bar(lambda count: drawn.advance(task, count))
