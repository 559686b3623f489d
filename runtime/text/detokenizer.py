"""Turn tokens into text one at a time, with the same result as the tokenizer's own decoding of them all."""

import codecs

from precast.runtime.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back an unfinished character, and a run of SentencePiece's byte tokens until the run ends.

    The tokenizer replaces every byte of such a run if any part of it is not UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool) -> None:
        """`starts_text` says that the tokens continue nothing, so that SentencePiece drops their first space."""
        self._tokenizer = tokenizer
        self._at_start = starts_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._run: list[int] = []
        self._released = 0
        self._is_settled = not starts_text  # nothing before the next token can change its text
        self.pending = ""  # the whole characters in the run so far

    @property
    def position(self) -> int:
        """Where in the text the next token starts."""
        return self._released + len(self.pending)

    def push(self, token: int) -> str:
        """Return the text that a token releases."""
        tokenizer = self._tokenizer
        text = tokenizer.token_text(token)
        if text and self._is_settled:
            self._released += len(text)
            return text
        self._is_settled = bool(text)
        content = tokenizer.token_bytes(token)
        if tokenizer.is_byte(token):
            first = self._at_start and not self._run and content == b" "
            self.pending += tokenizer.decode([token]) if first else self._decoder.decode(content)
            self._run.append(token)
            return ""
        if not content:
            return ""
        run = self.flush() if self._run else ""
        text = self._decoder.decode(tokenizer.first_token_bytes(token) if self._at_start else content)
        self._at_start = False
        self._released += len(text)
        return run + text

    def flush(self) -> str:
        """Return all that is held back."""
        text = self._decoder.decode(b"", final=True)
        if self._run:
            content = b"".join(map(self._tokenizer.token_bytes, self._run))
            is_valid = content.decode(errors="replace").encode() == content
            text = self.pending if is_valid else "\ufffd" * len(content)
            self._run = []
            self.pending = ""
            self._at_start = False
        self._released += len(text)
        return text
