"""A sequence as the scheduler sees it, and the part of it that one step computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from precast.runtime.core.pages import page_key
from precast.runtime.sampling.row_sampling import RowSampling


@dataclass(eq=False)
class Request:
    """One sequence. Its generation appends tokens; the scheduler keeps the rest."""

    tokens: list[int]
    next_logits_position: int  # the first position whose logits are still needed
    tier: str = "default"
    owner: bytes = b""  # pages are shared only between requests with the same one
    needs_logits: bool = True  # or else only the best token
    rank: tuple[int, int] = (0, 0)  # lower runs first and is preempted last
    num_computed_tokens: int = 0
    num_cached_tokens: int | None = None  # found in the prefix cache when first admitted
    num_draft_computed_tokens: int = 0  # by a draft model, under the same page numbers
    page_keys: list[bytes] = field(default_factory=list)  # of its first full pages, as far as they have been needed
    num_shared_tokens: int = 0  # that an earlier prompt also began with, if it could not be resumed there
    token_types: Sequence[int] = ()  # for an encoder: which text of a pair each token is in
    num_tokens_ahead: int = 0  # for an encoder: in the texts that came before it in the same call
    describe_sampling: Callable[["Chunk"], Sequence[RowSampling]] | None = None  # set if the device samples
    adapter: int = 0  # which LoRA adapter, counted from 1. `owner` must differ with it
    num_prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)

    @property
    def num_pending_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    def page_key(self, number: int, page_size: int) -> bytes:
        """Return the name of a full page, which stands for the owner and every token up to that page's end."""
        keys = self.page_keys
        while len(keys) <= number:
            start = len(keys) * page_size
            keys.append(page_key(keys[-1] if keys else self.owner, self.tokens[start : start + page_size]))
        return keys[number]


class Chunk(NamedTuple):
    """Positions `start` to `stop` of a request, of which the last `num_logits` get logits."""

    request: Request
    start: int
    stop: int
    num_logits: int
    draft_tokens: Sequence[int] = ()  # at the positions past the request's end. They never enter its own tokens

    @property
    def tokens(self) -> list[int]:
        own = self.request.tokens
        if self.stop <= len(own):
            return own[self.start : self.stop]
        return [*own[self.start :], *self.draft_tokens[max(self.start - len(own), 0) : self.stop - len(own)]]
