"""Cut a text, or a pair of texts, to a number of tokens, keeping the tokens that the tokenizer puts around them."""

from dataclasses import dataclass

from precast.runtime.text.backend import Encoded
from precast.runtime.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Frame:
    """How many tokens a tokenizer adds before a text, between the two of a pair, and after."""

    before: int
    between: int
    after: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, *, pair: bool) -> "Frame":
        """Learn the frame from what the tokenizer makes of a text of one letter."""
        letter = tokenizer.encode("a", add_special_tokens=False)
        ((tokens, _),) = tokenizer.encode_batch([("a", "a") if pair else "a"])
        starts = [i for i in range(len(tokens)) if tokens[i : i + len(letter)] == letter]
        between = starts[-1] - starts[0] - len(letter) if pair else 0
        return cls(starts[0], between, len(tokens) - starts[-1] - len(letter))

    @property
    def size(self) -> int:
        return self.before + self.between + self.after

    def truncate(self, encoded: Encoded, limit: int, *, first: int | None = None, from_left: bool = False) -> Encoded:
        """Return `limit` of the tokens. `first` counts those of a pair's first text.

        As in transformers, the longer text of a pair is cut first, and then both alike.
        """
        total = len(encoded.tokens) - self.size
        room = limit - self.size
        first = total if first is None else first
        second = total - first
        shorter = min(first, second, room // 2)
        shares = (shorter, room - shorter) if first <= second else (room - shorter, shorter)
        starts = (self.before, self.before + first + self.between)
        tokens = list(encoded.tokens)
        types = list(encoded.types)
        for start, length, share in reversed(list(zip(starts, (first, second), shares, strict=True))):
            dropped = slice(start, start + length - share) if from_left else slice(start + share, start + length)
            del tokens[dropped], types[dropped]
        return Encoded(tokens, types)
