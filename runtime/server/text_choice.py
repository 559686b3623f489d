"""One choice of a `/v1/completions` reply, with its echo and log-probabilities."""

import codecs
from typing import Any

from precast.runtime.generation import Generation
from precast.runtime.results import Piece, TokenLogprob
from precast.runtime.sampling import Logits, token_logprob
from precast.runtime.server.job import Json
from precast.runtime.server.protocol import CompletionBody
from precast.runtime.text.tokenizer import Tokenizer


class TextChoice:
    """See `Choice`."""

    def __init__(self, generation: Generation, tokenizer: Tokenizer, body: CompletionBody, prompt: Any) -> None:
        self.generation, self._tokenizer, self._alternatives = generation, tokenizer, body.logprobs or 0
        self._unsent_text = (prompt if isinstance(prompt, str) else tokenizer.decode(prompt)) if body.echo else ""
        self._unsent_entries: list[TokenLogprob] = []
        self._unscored: list[int] = []  # an echoed prompt's first token, which nothing predicts
        self._offset, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")
        if body.echo and body.logprobs is not None:
            self._unscored = generation.request.tokens[:1]
            generation.watch_logits(self._score_prompt)

    def chunks(self, piece: Piece) -> list[Json]:
        return [self.whole(piece)]

    def whole(self, piece: Piece) -> Json:
        echoed, self._unsent_text = self._unsent_text, ""
        logprobs = None if piece.logprobs is None else self._logprobs(piece.logprobs, len(echoed))
        return {"text": echoed + piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _score_prompt(self, position: int, logits: Logits) -> None:
        if position + 1 < self.generation.num_prompt_tokens:
            token = self.generation.request.tokens[position + 1]
            self._unsent_entries.append(token_logprob(logits, token, self._alternatives))

    def _logprobs(self, generated: list[TokenLogprob], echoed_length: int) -> Json:
        label, entries, nulls = (
            self._tokenizer.token_label,
            self._unsent_entries + generated,
            [None] * len(self._unscored),
        )
        echoed = self._unscored + [entry.token_id for entry in self._unsent_entries]
        self._unscored, self._unsent_entries = [], []
        offsets = [min(self._advance(token), echoed_length) for token in echoed]
        if echoed:
            self._offset = echoed_length
        offsets += [self._advance(entry.token_id) for entry in generated]
        tops = [{**entry.top, entry.token_id: entry.logprob} for entry in entries]
        return {
            "tokens": [label(token) for token in (*echoed, *(entry.token_id for entry in generated))],
            "token_logprobs": [*nulls, *(entry.logprob for entry in entries)],
            "top_logprobs": [*nulls, *({label(token): logprob for token, logprob in top.items()} for top in tops)],
            "text_offset": offsets,
        }

    def _advance(self, token: int) -> int:
        """Where a token starts in the choice's text."""
        start = self._offset
        if not self._tokenizer.is_silent(token):
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return start
