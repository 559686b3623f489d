"""How often guesses of each kind have been right."""

from typing import NamedTuple


class Kind(NamedTuple):
    """Guesses that look alike, and the share of them that is expected to be right before any has been checked."""

    source: str
    expected: float


class Odds:
    """Counts that halve every `memory` steps, so a source that was given up on is tried again.

    A request's own odds start from those of all requests, which are `wider`. That start counts as `trust` guesses.
    """

    def __init__(self, memory: int, trust: int, wider: "Odds | None" = None) -> None:
        self._memory, self._trust, self._wider, self._steps = memory, trust, wider, 0
        self._counts: dict[Kind, tuple[float, float]] = {}  # right, and in all

    def chance(self, kind: Kind) -> float:
        """That such a guess is right, if those before it are."""
        right, trials = self._counts.get(kind, (0, 0))
        expected = self._wider.chance(kind) if self._wider else kind.expected
        return (right + self._trust * expected) / (trials + self._trust)

    def record(self, kind: Kind, was_right: bool) -> None:
        """Count a guess, in the wider odds too."""
        right, trials = self._counts.get(kind, (0, 0))
        self._counts[kind] = right + was_right, trials + 1
        if self._wider:
            self._wider.record(kind, was_right)

    def age(self) -> None:
        """Count one of the engine's steps."""
        self._steps += 1
        if self._steps % self._memory == 0:
            self._counts = {kind: (right / 2, trials / 2) for kind, (right, trials) in self._counts.items()}
