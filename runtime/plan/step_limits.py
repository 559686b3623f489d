"""How large a step may be. A target chooses, its plan records, and the scheduler obeys."""

from msgspec import Struct


class StepLimits(Struct, frozen=True):
    """The most tokens, sequences and rows of logits that one step may hold."""

    max_tokens: int
    max_sequences: int
    max_logits: int

    def __post_init__(self) -> None:
        if not 0 < self.max_sequences <= min(self.max_tokens, self.max_logits):
            raise ValueError("a step must have a token and a row of logits for each of its sequences")

    def within(self, other: "StepLimits") -> "StepLimits":
        """Return the limits of a step that must keep to both."""
        return StepLimits(
            min(self.max_tokens, other.max_tokens),
            min(self.max_sequences, other.max_sequences),
            min(self.max_logits, other.max_logits),
        )
