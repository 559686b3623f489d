"""Count the tokens of a thought, and say how to close it once there are enough."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ThinkingBudget:
    """The state of one reply. `opening` is what it has yet to write before its thought begins."""

    num_tokens_left: int
    opening: bytes
    close: bytes
    close_tokens: tuple[int, ...]
    recent_text: bytes = b""
    num_forced: int = 0

    @property
    def forced_token(self) -> int | None:
        """The token that has to come next, if the budget is spent."""
        if self.opening or self.num_tokens_left > 0:
            return None
        return self.close_tokens[self.num_forced]

    def after(self, token: int, content: bytes) -> "ThinkingBudget | None":
        """Return the state after a token that adds `content`, or None if the reply has no open thought any more."""
        text = self.recent_text + content
        if self.opening:
            text = text.lstrip()
            if not text.startswith(self.opening):
                return replace(self, recent_text=text) if self.opening.startswith(text) else None
            return replace(self, opening=b"", recent_text=text.removeprefix(self.opening))
        if self.close in text:
            return None
        # Tokens with which the model began to close the thought are not forced a second time.
        num_forced = self.num_forced + 1 if token == self.close_tokens[self.num_forced] else 0
        num_forced = num_forced or int(token == self.close_tokens[0])
        recent_text = text[-len(self.close) :]
        return replace(self, num_tokens_left=self.num_tokens_left - 1, recent_text=recent_text, num_forced=num_forced)
