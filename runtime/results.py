"""What generation returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """A token's log-probability under the model, before temperature, penalties and filters."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at that position, best first


@dataclass(frozen=True, kw_only=True)
class Piece:
    """Part of a streamed reply. Text can trail its tokens, while a character or a stop string is incomplete."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None  # set on the last piece


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole reply. `token_ids` includes the token that ended it; `text` has no end token or stop string."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    prompt_tokens: int
    cached_tokens: int  # of the prompt, found in the prefix cache


def concatenate(pieces: Sequence[Piece]) -> Piece:
    """Consecutive pieces as one."""
    last = pieces[-1]
    return Piece(
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None if last.logprobs is None else [entry for piece in pieces for entry in piece.logprobs or ()],
        finish_reason=last.finish_reason,
    )


def join_pieces(pieces: Sequence[Piece], prompt_tokens: int, cached_tokens: int) -> Completion:
    """The reply that a finished stream adds up to."""
    return Completion(**vars(concatenate(pieces)), prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)
