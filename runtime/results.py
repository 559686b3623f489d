"""What an engine returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """A token's log-probability under the model, before temperature, penalties and filters."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at that position, best first


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made. `arguments` is JSON text, which is incomplete if the reply was cut short."""

    id: str
    name: str
    arguments: str

    def as_openai(self) -> dict[str, Any]:
        """Return the call as an entry of an assistant's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True, kw_only=True)
class Piece:
    """Part of a streamed reply. Text can trail its tokens, while a character or a stop string is incomplete."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None  # set on the last piece
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # those that end in this piece


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole reply. `token_ids` includes the token that ended it; `text` has no end token or stop string."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    prompt_tokens: int
    cached_tokens: int  # of the prompt, found in the prefix cache
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_openai() for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class RankedDocument:
    """A document's place in the list that was given, and how well it answers the query. Higher is better."""

    index: int
    score: float


@dataclass(frozen=True)
class Classification:
    """A text's best label, and the score of each of the model's labels, in the order of `Engine.labels`."""

    label: str
    scores: list[float]


def concatenate(pieces: Sequence[Piece]) -> Piece:
    """Return consecutive pieces as one."""
    last = pieces[-1]
    return Piece(
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None if last.logprobs is None else [entry for piece in pieces for entry in piece.logprobs or ()],
        finish_reason=last.finish_reason,
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
    )


def join_pieces(pieces: Sequence[Piece], prompt_tokens: int, cached_tokens: int) -> Completion:
    """Return the reply that a finished stream adds up to."""
    return Completion(**vars(concatenate(pieces)), prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)
