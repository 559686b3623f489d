"""Read a user's text, and cut it into sequences that a model can take."""

from collections.abc import Sequence
from pathlib import Path

from precast.runtime.errors import OptionError
from precast.runtime.text.encoding import decode_text, require_text
from precast.runtime.text.tokenizer import Tokenizer

MOST_BYTES = 1 << 22  # far more than is ever used; a whole corpus would take minutes and gigabytes to tokenize


def read_text(path: Path, field: str) -> str:
    """Return a text file's content. A huge file is cut at the end of a line. Errors blame the option `field`."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES)
            whole = not file.read(1)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}. Check the path.", field=field) from error
    text = decode_text(content)
    if not whole:
        text = text.rpartition("\n")[0] or text[:-1]  # the last character may be cut in two
    if not require_text(text, str(path), field).strip():
        raise OptionError(f"{path} is empty. Give a file with text in it.", field=field)
    return text


def cut_text(text: str, tokenizer: Tokenizer, length: int, vocab_size: int, *, whole: bool = False) -> list[list[int]]:
    """Return consecutive sequences of up to `length` tokens, each starting as the tokenizer starts a text.

    With `whole`, each also ends as one does. An encoder attends to that last token far more than to any other.
    """
    bare = tokenizer.encode("a", add_special_tokens=False)
    marked = tokenizer.encode("a")
    start = marked[: marked.index(bare[0])][: length - 1] if bare and bare[0] in marked else []
    tokens = embeddable(tokenizer.encode(text, add_special_tokens=False), vocab_size)
    end = marked[len(start) + len(bare) :][: length - len(start) - 1] if whole else []
    step = length - len(start) - len(end)
    return [start + tokens[i : i + step] + end for i in range(0, len(tokens), step)]


def embeddable(tokens: Sequence[int], vocab_size: int) -> list[int]:
    """Return the tokens without the added ones that some models have no embedding for."""
    return [token for token in tokens if token < vocab_size]


def spread(sequences: list[list[int]], max_tokens: int) -> list[list[int]]:
    """Return sequences from all along the text, with about that many tokens together."""
    count = max(len(sequences) * max_tokens // max(sum(map(len, sequences)), 1), 1)
    return sequences if count >= len(sequences) else [sequences[i * len(sequences) // count] for i in range(count)]
