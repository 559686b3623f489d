"""The texts that a plan is measured on, and that nothing is calibrated on.

`builtin.txt` is model-written. `opticks.txt` is from Newton's Opticks, which is in the public domain. It is a part of
the text of `benchmarks/quality.py`, and is cut and scored in the same way, so that the two figures can be compared.
"""

from dataclasses import dataclass
from pathlib import Path

from precast.compiler.source.text_file import cut_text, read_text, spread
from precast.runtime.errors import OptionError
from precast.runtime.plan.report import COMPARABLE_TEXT
from precast.runtime.text.tokenizer import Tokenizer

BUILTIN = Path(__file__).with_name("builtin.txt")
OPTICKS = Path(__file__).with_name("opticks.txt")
MAX_LENGTH = 2048  # a sequence's logits are held whole
MAX_TOKENS = 16384
QUICK_LENGTH = 512
QUICK_POOLED_LENGTH = 128
QUICK_TOKENS = 1024


@dataclass(frozen=True)
class Text:
    """A text, its name in reports, and how much of it to use."""

    content: str
    name: str
    length: int = MAX_LENGTH
    max_tokens: int = MAX_TOKENS
    unscored: float = 0  # the share of each sequence that is only context

    @classmethod
    def read(cls, path: Path) -> "Text":
        """Return the text of a user's file."""
        return cls(read_text(path, "text"), str(path))

    @classmethod
    def builtin(cls) -> "Text":
        """Return prose, code and several languages, which a budget is held against."""
        return cls(read_text(BUILTIN, "text"), "the built-in text")

    @classmethod
    def quick(cls, pools: bool) -> "Text":
        """Return what a build with no budget is measured on. A model that pools needs many short texts."""
        if pools:
            return cls(cls.builtin().content, "excerpts of the built-in text", QUICK_POOLED_LENGTH, QUICK_TOKENS)
        return cls(read_text(OPTICKS, "text"), COMPARABLE_TEXT, QUICK_LENGTH, QUICK_TOKENS, unscored=0.5)

    def sequences(self, tokenizer: Tokenizer, context: int, vocab_size: int) -> list[list[int]]:
        """Return the text as sequences of token ids, each with at least one token to predict."""
        pieces = cut_text(self.content, tokenizer, min(self.length, context), vocab_size)
        if not (usable := [tokens for tokens in pieces if len(tokens) > 1]):
            raise OptionError(f"{self.name} is too short to measure on. Give at least two tokens.", field="text")
        return spread(usable, self.max_tokens)
