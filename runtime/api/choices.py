"""The job of OpenAI's two routes that answer with a list of choices."""

from collections.abc import Sequence
from typing import Protocol

from precast.runtime.api.body import Json
from precast.runtime.api.errors import openai_error
from precast.runtime.api.job import Context, StreamEvent
from precast.runtime.api.sampling_body import ChoicesBody
from precast.runtime.core.generation import Generation
from precast.runtime.results import Piece, concatenate


class Choice(Protocol):
    """One sequence of a request. Its job calls either `chunks` for each piece, or `whole` once."""

    @property
    def generation(self) -> Generation: ...

    def chunks(self, piece: Piece) -> list[Json]:
        """Return streamed choices, without their index. Even a token with no text gets one, so clients can time it."""

    def whole(self, piece: Piece) -> Json:
        """Return the choice for a piece that holds the whole reply."""


class ChoicesJob:
    """A `Job` with the `n` choices of each prompt, one prompt after another."""

    def __init__(
        self, context: Context, body: ChoicesBody, choices: Sequence[Choice], prefix: str, kind: str, echoed: int = 0
    ) -> None:
        self.generations = [choice.generation for choice in choices]
        self.stream = body.stream
        self.echoed_logprobs = echoed
        self._choices = choices
        self._firsts = self.generations[:: body.n]  # each prompt counts once, however many choices it has
        self._options = body.stream_options
        self._completion_tokens = 0
        self._head = {
            "id": f"{prefix}-{context.id}",
            "object": kind,
            "created": context.created,
            "model": context.model,
            "service_tier": body.tier,
        }

    def whole(self, pieces: Sequence[Sequence[Piece]]) -> Json:
        joined = [concatenate(own) for own in pieces]
        self._completion_tokens = sum(len(piece.token_ids) for piece in joined)
        choices = [{"index": i, **self._choices[i].whole(piece)} for i, piece in enumerate(joined)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def on_piece(self, number: int, piece: Piece) -> list[StreamEvent]:
        self._completion_tokens += len(piece.token_ids)
        usage = {"usage": self._usage()} if self._options.continuous_usage_stats else {}
        chunks = self._choices[number].chunks(piece)
        return [StreamEvent({**self._head, "choices": [{"index": number, **chunk}], **usage}) for chunk in chunks]

    def on_end(self, error: Exception | None) -> list[StreamEvent]:
        events = []
        if error:
            events.append(StreamEvent(openai_error(error)))
        elif self._options.include_usage:
            events.append(StreamEvent({**self._head, "choices": [], "usage": self._usage()}))
        return [*events, StreamEvent("[DONE]")]

    def _usage(self) -> Json:
        prompt_tokens = sum(generation.num_prompt_tokens for generation in self._firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(x.num_cached_tokens for x in self._firsts)},
        }
