"""The text for smoothing, `auto` and calibration. `excerpts.txt` is model-written, and no loss is measured on it."""

from collections.abc import Mapping
from pathlib import Path

from precast.compiler.source.text_file import cut_text
from precast.runtime.text.tokenizer import Tokenizer

EXCERPTS = Path(__file__).with_name("excerpts.txt")
LENGTH = 64


def tokenize_excerpts(
    tokenizer_files: Mapping[str, bytes], max_context: int, *, whole: bool = False
) -> list[list[int]]:
    """Return the start of each excerpt. No chat template is used, so that a new one changes no weight."""
    tokenizer = Tokenizer(tokenizer_files)
    length = min(LENGTH, max_context)
    excerpts = EXCERPTS.read_text(encoding="utf-8").split("\n\n")
    vocab_size = tokenizer.num_ordinary_tokens
    return [x for text in excerpts for x in cut_text(text, tokenizer, length, vocab_size, whole=whole)[:1]]


def join_excerpts(tokenizer_files: Mapping[str, bytes], length: int) -> list[list[int]]:
    """Return all of the text, in sequences of up to `length` tokens."""
    tokenizer = Tokenizer(tokenizer_files)
    return cut_text(EXCERPTS.read_text(encoding="utf-8"), tokenizer, length, tokenizer.num_ordinary_tokens)
