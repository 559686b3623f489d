"""Estimate the acceptance rate of each kind of draft token."""

from typing import NamedTuple

MEAN_PRIOR_WEIGHT = 2  # in tokens: with less, a few doubtful ones end a good run; with more, a bad run goes on too long


class DraftKind(NamedTuple):
    """Draft tokens that look alike, and the acceptance rate that is expected of them before any has been verified."""

    source: str
    prior: float


class AcceptanceRates:
    """Counts accepted draft tokens. Counts halve every `half_life` steps, so an abandoned source is tried again.

    A request's own rates start from those of all requests, its `parent`. That start counts as `prior_weight` tokens.
    """

    def __init__(self, half_life: int, prior_weight: int, parent: "AcceptanceRates | None" = None) -> None:
        self._half_life = half_life
        self._prior_weight = prior_weight
        self._parent = parent
        self._steps = 0
        self._counts: dict[DraftKind, tuple[float, float]] = {}  # accepted, and in all

    def rate(self, kind: DraftKind) -> float:
        """Return the chance that such a token is accepted, if those before it are."""
        accepted, trials = self._counts.get(kind, (0, 0))
        prior = self._parent.rate(kind) if self._parent else kind.prior
        return (accepted + self._prior_weight * prior) / (trials + self._prior_weight)

    def mean_rate(self, unknown: DraftKind) -> float:
        """Return the mean rate of the tokens that a source has drafted, for one whose kind is not known yet.

        That is steadier than its hits and misses, a few of which would end the drafting.
        """
        drafted = [(kind, trials) for kind, (_, trials) in self._counts.items() if kind.source == unknown.source]
        prior = self._parent.mean_rate(unknown) if self._parent else unknown.prior
        accepted = sum(self.rate(kind) * trials for kind, trials in drafted)
        return (accepted + MEAN_PRIOR_WEIGHT * prior) / (sum(trials for _, trials in drafted) + MEAN_PRIOR_WEIGHT)

    def record(self, kind: DraftKind, is_accepted: bool) -> None:
        """Count a draft token, in the parent too."""
        accepted, trials = self._counts.get(kind, (0, 0))
        self._counts[kind] = accepted + is_accepted, trials + 1
        if self._parent:
            self._parent.record(kind, is_accepted)

    def age(self) -> None:
        """Count one of the engine's steps, and halve the counts once a half-life has passed."""
        self._steps += 1
        if self._steps % self._half_life == 0:
            self._counts = {kind: (accepted / 2, trials / 2) for kind, (accepted, trials) in self._counts.items()}
