"""A checked request, and how its route turns pieces into OpenAI's choices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from precast.runtime.core.generation import Generation
from precast.runtime.core.pages import owner_key
from precast.runtime.engine_core import EngineCore, Prompt
from precast.runtime.errors import OptionError
from precast.runtime.params import SamplingParams
from precast.runtime.results import Piece
from precast.runtime.server.limits import MAX_QUEUED_PROMPT_TOKENS, MAX_REPLY_LOGPROBS
from precast.runtime.server.protocol import GenerationBody, StreamOptions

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

    choices: list[Choice]
    n: int
    tier: str
    stream: StreamOptions | None
    echoed_logprobs: int
    id_prefix: str
    whole_object: str
    chunk_object: str

    def usage(self, completion_tokens: int) -> Json:
        """Each prompt counts once, however many choices it has."""
        firsts = [choice.generation for choice in self.choices[:: self.n]]
        prompt_tokens = sum(generation.num_prompt_tokens for generation in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(generation.num_cached_tokens for generation in firsts)},
        }


def start_generations(
    core: EngineCore,
    body: GenerationBody,
    prompts: Sequence[Prompt],
    params: SamplingParams,
    api_key: str | None,
    *,
    echo: bool = False,
) -> tuple[list[Generation], int]:
    """Return the `n` generations of each prompt, and how many log-probabilities echoing their prompts will take."""
    sequences, each = len(prompts) * body.n, 0 if params.logprobs is None else 1 + params.logprobs
    room = max(MAX_REPLY_LOGPROBS // (sequences * each), 1) if each and not body.stream else None
    owner = owner_key(api_key, body.cache_salt, body.user, body.safety_identifier)
    generations, prompt_tokens = [], 0
    for generation in core.prepare_all(prompts, params, n=body.n, tier=body.tier, owner=owner, default_max_tokens=room):
        generations.append(generation)
        if (prompt_tokens := prompt_tokens + generation.num_prompt_tokens) > MAX_QUEUED_PROMPT_TOKENS:
            raise OptionError(
                f"The prompts' tokens times n may be at most {MAX_QUEUED_PROMPT_TOKENS:,}. Split the request.",
                field="prompt",
            )
    echoed = each * prompt_tokens if echo else 0
    generated = 0 if body.stream else each * sum(generation.num_tokens_left for generation in generations)
    if echoed + generated > MAX_REPLY_LOGPROBS:
        raise OptionError(
            f"The reply could hold {echoed + generated:,} log-probabilities at once, and the limit is "
            f"{MAX_REPLY_LOGPROBS:,}. Ask for fewer alternatives or tokens, stream, or split the request.",
            field="logprobs",
        )
    return generations, echoed
