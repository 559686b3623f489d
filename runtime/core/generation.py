"""One request's progress from logits to pieces of text."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast.runtime.core.pages import owner_key
from precast.runtime.core.request import Chunk, Request
from precast.runtime.errors import PrecastError
from precast.runtime.executor.interface import Row
from precast.runtime.params import SamplingParams
from precast.runtime.results import FinishReason, Piece, TokenLogprob
from precast.runtime.sampling.logits import Logits
from precast.runtime.sampling.logprobs import token_logprob
from precast.runtime.sampling.row_sampling import RowSampling
from precast.runtime.sampling.sampler import Sampler
from precast.runtime.text.detokenizer import Detokenizer
from precast.runtime.text.stream import TextStream
from precast.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from precast.runtime.text.grammar import Constraint

Event = Piece | PrecastError
"""A request's last event is an error or a piece with a finish reason, unless it is cancelled first."""


def is_last(event: Event) -> bool:
    """Return whether no event follows this one."""
    return isinstance(event, PrecastError) or event.finish_reason is not None


class Findings(NamedTuple):
    """What running a generation tells its caller besides its pieces."""

    num_cached_tokens: int | None
    matched_stop: str | None
    prompt_logprobs: list[TokenLogprob]
    output: Logits | None = None  # of a plan that generates nothing


class Generation:
    """Made and checked on the caller's thread; once submitted, only the engine's thread changes it.

    Until then it can be copied to another process, random state and all, and any copy gives the same reply.
    """

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer,
        *,
        max_tokens: int,
        tier: str,
        owner: bytes = b"",
        adapter: int = 0,
        sampler: Sampler | None = None,
        constraint: "Constraint | None" = None,
        shown_tokens: frozenset[int] = frozenset(),
        starts_text: bool = False,
    ) -> None:
        """`shown_tokens` are the control tokens whose spelling the text keeps, for a reply's parser.

        `starts_text` says that the reply is a text of its own, as in a chat, and does not continue the prompt.
        """
        self.sampler = sampler or Sampler(params, prompt)
        self.num_prompt_tokens = len(prompt)
        is_plain = self.sampler.is_plain_greedy and not (constraint or params.min_tokens) and params.logprobs is None
        owner = owner_key(owner, adapter) if adapter else owner  # an adapter changes all that is cached
        self.request = Request(prompt, len(prompt) - 1, tier, owner, needs_logits=not is_plain, adapter=adapter)
        self._params = params
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._constraint = constraint
        self._shown_tokens = shown_tokens
        self._text = TextStream(() if params.min_tokens else params.stop)
        # A grammar counts the first token's space, so the text must keep it.
        self._detokenizer = Detokenizer(tokenizer, starts_text=starts_text and not constraint)
        self._watcher: Callable[[int, Logits], None] | None = None
        self.prompt_logprobs: list[TokenLogprob] = []  # of each token but the first, after `score_prompt`

    @property
    def matched_stop(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._text.matched

    @property
    def num_cached_tokens(self) -> int:
        return self.request.num_cached_tokens or 0

    @property
    def num_tokens_left(self) -> int:
        """The most that the reply can still grow."""
        return self.num_prompt_tokens + self._max_tokens - len(self.request.tokens)

    @property
    def has_grammar(self) -> bool:
        return self._constraint is not None

    def watch_logits(self, watcher: Callable[[int, Logits], None], *, start: int = 0) -> None:
        """Have `watcher(position, logits)` called once for each position from `start`. It must not keep the row."""
        self._watcher = watcher
        self.request.next_logits_position = start
        self.request.needs_logits = True

    def score_prompt(self, alternatives: int) -> None:
        """Have `prompt_logprobs` filled before the first piece."""
        self.watch_logits(partial(_score, self.request.tokens[1:], alternatives, self.prompt_logprobs))

    def resume(self, reply: Sequence[int]) -> None:
        """Move past the tokens that another copy has made, which did not end its reply, and compute none of them."""
        if reply:
            self._watcher = None
            self.prompt_logprobs = []
            for token in reply:
                self.advance(len(self.request.tokens) - 1, token)
            self.request.next_logits_position = len(self.request.tokens) - 1

    def findings(self) -> Findings:
        """Return what the generation that this is a copy of should be told, with its first piece and its last."""
        scored = self.prompt_logprobs
        self.prompt_logprobs = []
        return Findings(self.request.num_cached_tokens, self.matched_stop, scored)

    def adopt(self, findings: Findings) -> None:
        """Take what a copy has found."""
        self.request.num_cached_tokens = findings.num_cached_tokens
        self._text.matched = findings.matched_stop
        self.prompt_logprobs += findings.prompt_logprobs

    def describe_sampling(self, chunk: Chunk, vocab_size: int) -> list[RowSampling]:
        """Return how a device is to choose the token of each of a chunk's rows, or nothing if the host must."""
        if self._watcher or (chunk.draft_tokens and (self._constraint or self.sampler.follows_reply)):
            return []
        tokens = self.request.tokens
        num_generated = len(tokens) - self.num_prompt_tokens
        num_unread = int(tokens[-1] < 0)  # a token that the device has chosen, and `advance` has yet to see
        rows = []
        for row in range(chunk.num_logits):
            try:
                allowed = self._allowed(vocab_size, may_end=num_generated + row >= self._params.min_tokens)
            except PrecastError:  # `advance` meets it again, and ends this request alone
                return []
            rows.append(self.sampler.describe(num_unread + row, allowed, self._params.logprobs))
        return rows

    def advance(self, position: int, logits: Row) -> Piece | None:
        """Take the row that follows `position`, and append the next token if that is the sequence's end."""
        tokens, params = self.request.tokens, self._params
        if self._watcher and isinstance(logits, np.ndarray):
            self._watcher(position, logits)
        if position < len(tokens) - 1:
            return None
        if self._max_tokens == 0:
            return Piece(
                text="", token_ids=[], logprobs=None if params.logprobs is None else [], finish_reason="length"
            )
        num_generated = len(tokens) - self.num_prompt_tokens
        if params.min_tokens and num_generated == params.min_tokens:
            self._text = TextStream(params.stop)
        token, logprobs = self._choose(logits, may_end=num_generated >= params.min_tokens)
        tokens.append(token)
        if token in params.stop_token_ids:
            ended = True
        elif self._constraint:
            ended = self._constraint.accept(token)
        else:
            ended = token in self._tokenizer.end_tokens and not params.ignore_eos
        full = self.num_tokens_left == 0
        text = self._release(token, last=ended or full)
        reason: FinishReason | None = "stop" if ended or self._text.matched else "length" if full else None
        return Piece(text=text, token_ids=[token], logprobs=logprobs, finish_reason=reason)

    def _release(self, token: int, *, last: bool) -> str:
        """Return the text that can be shown after this token."""
        text = hidden = ""
        if token in self._params.stop_token_ids:
            pass
        elif token in self._shown_tokens or not self._tokenizer.is_silent(token):
            text = self._detokenizer.push(token)
        elif self._text.awaits(spelling := self._tokenizer.spelling(token)):
            hidden = spelling
        pending = self._detokenizer.pending
        if last or hidden or (pending and self._text.would_stop(text + pending)):
            text += self._detokenizer.flush()
        return self._text.push(text, hidden=hidden, last=last)

    def _choose(self, logits: Row, *, may_end: bool) -> tuple[int, list[TokenLogprob] | None]:
        if not isinstance(logits, np.ndarray):
            token, logprobs = (logits, None) if isinstance(logits, int) else (logits.token_id, [logits])
            self.sampler.accept(token)
            return token, logprobs
        token = self.sampler.sample(logits, self._allowed(len(logits), may_end=may_end))
        alternatives = self._params.logprobs
        return token, None if alternatives is None else [token_logprob(logits, token, alternatives)]

    def _allowed(self, vocab_size: int, *, may_end: bool) -> NDArray[np.bool_] | None:
        """Return which tokens may come next, or None if any may."""
        allowed = self._constraint.allowed() if self._constraint else None
        if may_end:
            return allowed
        return self._without_end_tokens(np.ones(vocab_size, np.bool_) if allowed is None else allowed)

    def _without_end_tokens(self, allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Forbid the tokens that would end the reply, unless its grammar allows nothing else."""
        others = allowed.copy()
        others[[x for x in (*self._tokenizer.end_tokens, *self._params.stop_token_ids) if x < len(others)]] = False
        return others if others.any() else allowed


def _score(following: list[int], alternatives: int, scored: list[TokenLogprob], position: int, logits: Logits) -> None:
    if position < len(following):
        scored.append(token_logprob(logits, following[position], alternatives))
