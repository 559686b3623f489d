"""How often guesses of each kind have been right."""

from typing import NamedTuple

ANY_TRUST = 2  # in guesses: with less, a few doubtful ones end a good run; with more, a bad run goes on too long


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

    def chance_of_any(self, unknown: Kind) -> float:
        """For a guess from that source whose kind is not known yet: the mean chance of those that it has made.

        That is steadier than its hits and misses, a few of which would end the guessing.
        """
        made = [(kind, trials) for kind, (_, trials) in self._counts.items() if kind.source == unknown.source]
        expected = self._wider.chance_of_any(unknown) if self._wider else unknown.expected
        right = sum(self.chance(kind) * trials for kind, trials in made)
        return (right + ANY_TRUST * expected) / (sum(trials for _, trials in made) + ANY_TRUST)

    def record(self, kind: Kind, is_right: bool) -> None:
        """Count a guess, in the wider odds too."""
        right, trials = self._counts.get(kind, (0, 0))
        self._counts[kind] = right + is_right, trials + 1
        if self._wider:
            self._wider.record(kind, is_right)

    def age(self) -> None:
        """Count one of the engine's steps."""
        self._steps += 1
        if self._steps % self._memory == 0:
            self._counts = {kind: (right / 2, trials / 2) for kind, (right, trials) in self._counts.items()}
