"""What an API makes of a request: generations to run, and a way to write their pieces in its own JSON."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from precast.runtime.api import limits
from precast.runtime.api.body import Json
from precast.runtime.api.sampling_body import SamplingBody
from precast.runtime.api.store import ResponseStore
from precast.runtime.chat.conversation import AnswerFormat, Conversation
from precast.runtime.core.generation import Generation
from precast.runtime.core.pages import owner_key
from precast.runtime.engine_client import Batching, EngineClient, Prompt
from precast.runtime.errors import OptionError
from precast.runtime.params import SamplingParams
from precast.runtime.reply import Reply
from precast.runtime.results import Piece

_UNSET = SamplingParams()


class StreamEvent(NamedTuple):
    """One server-sent event."""

    data: Json | str
    name: str | None = None


class Job(Protocol):
    """A checked request. Its runner calls `whole` once, or else `on_piece` for each piece and then `on_end`."""

    @property
    def generations(self) -> Sequence[Generation]:
        """The sequences to run, by whose numbers the pieces are given."""

    @property
    def stream(self) -> bool:
        """Whether the client asked for events."""

    @property
    def echoed_logprobs(self) -> int:
        """How many log-probabilities it will hold besides its pieces'."""

    def whole(self, pieces: Sequence[Sequence[Piece]]) -> Json:
        """Return the response, given all the pieces of each sequence."""

    def on_piece(self, number: int, piece: Piece) -> list[StreamEvent]:
        """Return the events for the next piece of a sequence."""

    def on_end(self, error: Exception | None) -> list[StreamEvent]:
        """Return the last events, once every sequence has finished or the request has failed."""


@dataclass(frozen=True)
class Context:
    """Who runs a request, and for whom. `defaults` and `system` fill what a line of a prompt file leaves open."""

    core: EngineClient
    api_key: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))
    defaults: SamplingParams = _UNSET
    system: str | None = None
    store: ResponseStore | None = None
    served_name: str | None = None
    adapter: str | None = None

    @property
    def model(self) -> str:
        """The name that a response gives as its model's."""
        return self.adapter or self.served_name or self.core.plan.name

    def chat(
        self,
        body: SamplingBody,
        conversation: Conversation,
        params: SamplingParams,
        answer: AnswerFormat | None,
        *,
        n: int = 1,
        field: str = "messages",
        fit_to_cache: bool = False,
    ) -> list[Reply]:
        """Return `n` replies to a conversation, whose errors are blamed on `field`.

        With `fit_to_cache`, a `max_tokens` that the KV cache cannot hold is lowered and not refused.
        """
        conversation, params = conversation.with_default_system(self.system), self._with_defaults(params)

        def prepare(batching: Batching) -> Iterator[Reply]:
            if fit_to_cache and params.max_tokens:
                batching = batching._replace(default_max_tokens=params.max_tokens)
                return self.core.prepare_chat(
                    conversation, dataclasses.replace(params, max_tokens=None), answer, batching
                )
            return self.core.prepare_chat(conversation, params, answer, batching)

        try:
            return self._start(body, params, n, n, prepare)[0]
        except OptionError as error:
            error.field = field if error.field in ("prompt", "messages") else error.field
            raise

    def complete(
        self,
        body: SamplingBody,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        answer: AnswerFormat | None,
        *,
        n: int,
        echo: bool,
        default_max_tokens: int,
    ) -> tuple[list[Reply], int]:
        """Return `n` replies to each raw prompt, and how many log-probabilities echoing the prompts will take."""
        if (sequences := len(prompts) * n) > limits.MAX_SEQUENCES:
            raise OptionError(
                f"Prompts times n may be at most {limits.MAX_SEQUENCES}. Split the request.", field="prompt"
            )
        params = self._with_defaults(params)
        if params.max_tokens is None:
            params = dataclasses.replace(params, max_tokens=max(default_max_tokens, params.min_tokens))

        def prepare(batching: Batching) -> Iterator[Reply]:
            return map(Reply, self.core.prepare_all(prompts, params, answer, batching))

        return self._start(body, params, n, sequences, prepare, echo=echo)

    def _with_defaults(self, params: SamplingParams) -> SamplingParams:
        if self.adapter:
            params = dataclasses.replace(params, lora=self.adapter)
        if self.defaults is _UNSET:
            return params
        given = {name: value for name, value in vars(params).items() if value != getattr(_UNSET, name)}
        return dataclasses.replace(self.defaults, **given)

    def _start(
        self,
        body: SamplingBody,
        params: SamplingParams,
        n: int,
        sequences: int,
        prepare: Callable[[Batching], Iterator[Reply]],
        *,
        echo: bool = False,
    ) -> tuple[list[Reply], int]:
        each = 0 if params.logprobs is None else 1 + params.logprobs
        room = max(limits.MAX_REPLY_LOGPROBS // (sequences * each), 1) if each and body.holds_reply else None
        owner = owner_key(self.api_key, *body.owners)
        replies = []
        prompt_tokens = 0
        for reply in prepare(Batching(n=n, tier=body.tier, owner=owner, default_max_tokens=room)):
            replies.append(reply)
            prompt_tokens += reply.generation.num_prompt_tokens
            if prompt_tokens > limits.MAX_PROMPT_TOKENS:
                raise OptionError(
                    f"The prompts' tokens times n may be at most {limits.MAX_PROMPT_TOKENS:,}. Split the request.",
                    field="prompt",
                )
        echoed = each * prompt_tokens if echo else 0
        generated = each * sum(reply.generation.num_tokens_left for reply in replies) if body.holds_reply else 0
        if echoed + generated > limits.MAX_REPLY_LOGPROBS:
            raise OptionError(
                f"The reply could hold {echoed + generated:,} log-probabilities at once, and the limit is "
                f"{limits.MAX_REPLY_LOGPROBS:,}. Ask for fewer alternatives or tokens, stream, or split the request.",
                field="logprobs",
            )
        return replies, echoed
