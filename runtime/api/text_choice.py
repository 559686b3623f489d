"""One choice of a `/v1/completions` reply, with its echo and log-probabilities."""

import codecs
from typing import Any

from precast.runtime.api.body import Json
from precast.runtime.core.generation import Generation
from precast.runtime.results import Piece, TokenLogprob
from precast.runtime.text.detokenizer import Detokenizer
from precast.runtime.text.tokenizer import Tokenizer


class TextChoice:
    """A `Choice` that is plain text."""

    def __init__(
        self, generation: Generation, tokenizer: Tokenizer, prompt: Any, *, echo: bool, logprobs: int | None
    ) -> None:
        self.generation = generation
        self._tokenizer = tokenizer
        self._unsent_text = (prompt if isinstance(prompt, str) else tokenizer.decode(prompt)) if echo else ""
        self._unscored: list[int] = []  # an echoed prompt's first token, which nothing predicts
        self._prompt_text = prompt if isinstance(prompt, str) else None
        self._echoed_length = len(self._unsent_text)
        self._reply = Detokenizer(tokenizer, starts_text=False)
        if echo and logprobs is not None:
            self._unscored = generation.request.tokens[:1]
            generation.score_prompt(logprobs)

    def chunks(self, piece: Piece) -> list[Json]:
        return [self.whole(piece)]

    def whole(self, piece: Piece) -> Json:
        echoed, self._unsent_text = self._unsent_text, ""
        logprobs = None if piece.logprobs is None else self._logprobs(piece.logprobs)
        return {"text": echoed + piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _logprobs(self, generated: list[TokenLogprob]) -> Json:
        label = self._tokenizer.token_label
        scored = self.generation.prompt_logprobs if self._unscored else []
        entries = scored + generated
        nulls = [None] * len(self._unscored)
        echoed = self._unscored + [entry.token_id for entry in scored]
        self._unscored = []
        offsets = self._prompt_offsets(echoed) + [self._advance(entry.token_id) for entry in generated]
        tops = [{**entry.top, entry.token_id: entry.logprob} for entry in entries]
        return {
            "tokens": [label(token) for token in (*echoed, *(entry.token_id for entry in generated))],
            "token_logprobs": [*nulls, *(entry.logprob for entry in entries)],
            "top_logprobs": [*nulls, *({label(token): logprob for token, logprob in top.items()} for top in tops)],
            "text_offset": offsets,
        }

    def _advance(self, token: int) -> int:
        """Return where a generated token starts in the choice's text."""
        start = self._echoed_length + self._reply.position
        if not self._tokenizer.is_silent(token):
            self._reply.push(token)
        return start

    def _prompt_offsets(self, tokens: list[int]) -> list[int]:
        """Return where each token of the prompt starts in its echo."""
        if self._prompt_text is not None:
            return _align(self._tokenizer, tokens, self._prompt_text)
        echo = Detokenizer(self._tokenizer, starts_text=True)
        offsets = []
        for token in tokens:
            offsets.append(echo.position)
            echo.push(token)
        return offsets


def _align(tokenizer: Tokenizer, tokens: list[int], text: str) -> list[int]:
    """Find each token in the text that it was cut from.

    A tokenizer adds start tokens and spaces before a text, so this works back from the end.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = [decoder.decode(tokenizer.token_bytes(token)) for token in tokens]
    offsets = []
    end = len(text)
    for token, piece in zip(reversed(tokens), reversed(pieces), strict=True):
        if tokenizer.is_silent(token):  # it may have been added, or have taken the white space after it
            spelling = tokenizer.spelling(token)
            stripped = end
            while stripped and text[stripped - 1].isspace():
                stripped -= 1
            end = stripped - len(spelling) if text.endswith(spelling, 0, stripped) else end
        else:
            end -= len(piece if text.endswith(piece, 0, end) else piece.removeprefix(" "))
        end = max(end, 0)
        offsets.append(end)
    return offsets[::-1]
