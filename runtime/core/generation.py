"""One request's progress from logits to pieces of text."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from precast.runtime.core.request import Request
from precast.runtime.errors import PrecastError
from precast.runtime.params import SamplingParams
from precast.runtime.results import FinishReason, Piece, TokenLogprob
from precast.runtime.sampling.logits import Logits
from precast.runtime.sampling.logprobs import token_logprob
from precast.runtime.sampling.sampler import Sampler
from precast.runtime.text.detokenizer import Detokenizer
from precast.runtime.text.stream import TextStream
from precast.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from precast.runtime.text.grammar import Constraint

Event = Piece | PrecastError
"""A request's last event is an error or a piece with a finish reason, unless it is cancelled first."""


def is_last(event: Event) -> bool:
    """Whether no event follows this one."""
    return isinstance(event, PrecastError) or event.finish_reason is not None


class Generation:
    """Made and checked on the caller's thread; once submitted, only the engine's thread changes it."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer,
        *,
        max_tokens: int,
        tier: str,
        owner: bytes = b"",
        sampler: Sampler | None = None,
        starts_text: bool = False,
    ) -> None:
        """`starts_text` says that the reply is a text of its own, as in a chat, and does not continue the prompt."""
        self.request = Request(prompt, next_logits_position=len(prompt) - 1, tier=tier, owner=owner)
        self.num_prompt_tokens = len(prompt)
        self._params, self._tokenizer, self._max_tokens = params, tokenizer, max_tokens
        self.sampler = sampler or Sampler(params, prompt)
        self._text = TextStream(params.stop)
        self._detokenizer = Detokenizer(tokenizer, starts_text=starts_text)
        self.constraint: Constraint | None = None
        self.shown_tokens: frozenset[int] = frozenset()  # control tokens that the text keeps, for a reply's parser
        self._watcher: Callable[[int, Logits], None] | None = None

    @property
    def num_cached_tokens(self) -> int:
        return self.request.num_cached_tokens or 0

    @property
    def num_tokens_left(self) -> int:
        """The most that the reply can still grow."""
        return self.num_prompt_tokens + self._max_tokens - len(self.request.tokens)

    @property
    def needs_logits(self) -> bool:
        """Whether the best token alone would not do."""
        return bool(
            self._watcher or self.constraint or self._params.logprobs is not None or not self.sampler.is_plain_greedy
        )

    def watch_logits(self, watcher: Callable[[int, Logits], None], *, start: int = 0) -> None:
        """Have `watcher(position, logits)` called once for each position from `start`. It must not keep the row."""
        self._watcher, self.request.next_logits_position = watcher, start

    def advance(self, position: int, logits: Logits | int) -> Piece | None:
        """Take the logits that follow `position`, and choose the next token if that is the sequence's end."""
        tokens, params = self.request.tokens, self._params
        if self._watcher and not isinstance(logits, int):
            self._watcher(position, logits)
        if position < len(tokens) - 1:
            return None
        if self._max_tokens == 0:
            return Piece(
                text="", token_ids=[], logprobs=None if params.logprobs is None else [], finish_reason="length"
            )
        token, logprobs = self._choose(logits)
        tokens.append(token)
        if self.constraint:
            ended = self.constraint.accept(token)
        else:
            ended = token in self._tokenizer.end_tokens and not params.ignore_eos
        full = self.num_tokens_left == 0
        text = self._release(token, last=ended or full)
        reason: FinishReason | None = "stop" if ended or self._text.stopped else "length" if full else None
        return Piece(text=text, token_ids=[token], logprobs=logprobs, finish_reason=reason)

    def _release(self, token: int, *, last: bool) -> str:
        """Return the text that can be shown after this token."""
        if self.constraint and len(self.request.tokens) == self.num_prompt_tokens + 1:
            # A grammar counts the first token's space, so the text must keep it.
            self._detokenizer = Detokenizer(self._tokenizer, starts_text=False)
        text = hidden = ""
        if token in self.shown_tokens or not self._tokenizer.is_silent(token):
            text = self._detokenizer.push(token)
        elif self._text.awaits(spelling := self._tokenizer.spelling(token)):
            hidden = spelling
        pending = self._detokenizer.pending
        if last or hidden or (pending and self._text.would_stop(text + pending)):
            text += self._detokenizer.flush()
        return self._text.push(text, hidden=hidden, last=last)

    def _choose(self, logits: Logits | int) -> tuple[int, list[TokenLogprob] | None]:
        if isinstance(logits, int):
            return logits, None
        token = self.sampler.sample(logits, self.constraint.allowed() if self.constraint else None)
        alternatives = self._params.logprobs
        return token, None if alternatives is None else [token_logprob(logits, token, alternatives)]
