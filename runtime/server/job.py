"""A checked request, and how its route turns pieces into OpenAI's choices."""

from dataclasses import dataclass
from typing import Any, Protocol

from precast.runtime.generation import Generation
from precast.runtime.results import Piece
from precast.runtime.server.protocol import GenerationBody

Json = dict[str, Any]


class Choice(Protocol):
    """One sequence of a request. A route calls either `chunks` for each piece, or `whole` once."""

    @property
    def generation(self) -> Generation: ...

    def chunks(self, piece: Piece) -> list[Json]:
        """Streamed choices, without their index. Even a token with no text gets one, so clients can time it."""

    def whole(self, piece: Piece) -> Json:
        """The choice for a piece that holds the whole reply."""


@dataclass(frozen=True)
class Job:
    """The `n` choices of each prompt, one prompt after another."""

    body: GenerationBody
    choices: list[Choice]
    id_prefix: str
    whole_object: str
    chunk_object: str

    def usage(self, completion_tokens: int) -> Json:
        """Each prompt counts once, however many choices it has."""
        firsts = [choice.generation for choice in self.choices[:: self.body.n]]
        prompt_tokens = sum(generation.num_prompt_tokens for generation in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(generation.num_cached_tokens for generation in firsts)},
        }
