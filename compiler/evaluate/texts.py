"""The text that a plan is measured on. `builtin.txt` is model-written, and nothing is calibrated on it."""

from dataclasses import dataclass
from pathlib import Path

from precast.compiler.source.text_file import cut_text, read_text, spread
from precast.runtime.errors import OptionError
from precast.runtime.text.tokenizer import Tokenizer

BUILTIN = Path(__file__).with_name("builtin.txt")
MAX_LENGTH = 2048  # a sequence's logits are held whole
MAX_TOKENS = 16384
QUICK_LENGTH = 128
QUICK_TOKENS = 1024


@dataclass(frozen=True)
class Text:
    """A text, its name in reports, and how much of it to use."""

    content: str
    name: str
    length: int = MAX_LENGTH
    max_tokens: int = MAX_TOKENS

    @classmethod
    def read(cls, path: Path) -> "Text":
        """Return the text of a user's file."""
        return cls(read_text(path, "text"), str(path))

    @classmethod
    def builtin(cls, *, quick: bool) -> "Text":
        """Return prose, code and several languages: all of the text, or with `quick` short excerpts of it."""
        content = read_text(BUILTIN, "text")
        if quick:
            return cls(content, "excerpts of the built-in text", QUICK_LENGTH, QUICK_TOKENS)
        return cls(content, "the built-in text")

    def sequences(self, tokenizer: Tokenizer, context: int, vocab_size: int) -> list[list[int]]:
        """Return the text as sequences of token ids, each with at least one token to predict."""
        pieces = cut_text(self.content, tokenizer, min(self.length, context), vocab_size)
        if not (usable := [tokens for tokens in pieces if len(tokens) > 1]):
            raise OptionError(f"{self.name} is too short to measure on. Give at least two tokens.", field="text")
        return spread(usable, self.max_tokens)
