"""One reply as its caller reads it: a generation's pieces, split into text, reasoning and tool calls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from precast.runtime.chat.events import ArgumentsDelta, CallEnd, CallStart, ReasoningDelta, ReplyEvent, TextDelta
from precast.runtime.core.generation import Generation
from precast.runtime.results import Completion, FinishReason, Piece, ToolCall, concatenate, join_pieces

if TYPE_CHECKING:
    from precast.runtime.chat.parser import ReplyParser


class Reply:
    """Give each of the generation's pieces, in order, to one of `events`, `read` and `complete`.

    A raw completion has no parser, and is all text.
    """

    def __init__(self, generation: Generation, parser: "ReplyParser | None" = None) -> None:
        self.generation = generation
        self._parser = parser
        self._open_call: ToolCall | None = None

    def events(self, piece: Piece) -> list[ReplyEvent]:
        """Return what a piece adds to the reply."""
        if self._parser:
            return self._parser.push(piece.text, last=piece.finish_reason is not None)
        return [TextDelta(piece.text)] if piece.text else []

    def finish_reason(self, piece: Piece) -> FinishReason | None:
        """Return why the reply ends with this piece, if it does. The piece must have been given first."""
        called = piece.finish_reason == "stop" and self._parser and self._parser.called
        return "tool_calls" if called else piece.finish_reason

    def read(self, piece: Piece) -> Piece:
        """Return a piece with its reasoning and its finished calls taken out of its text."""
        if not self._parser:
            return piece
        text = reasoning = ""
        calls = []
        for event in self.events(piece):
            if isinstance(event, TextDelta):
                text += event.text
            elif isinstance(event, ReasoningDelta):
                reasoning += event.text
            elif isinstance(event, CallStart):
                self._open_call = ToolCall(event.id, event.name, "")
            elif self._open_call and isinstance(event, ArgumentsDelta):
                self._open_call = replace(self._open_call, arguments=self._open_call.arguments + event.text)
            elif self._open_call and isinstance(event, CallEnd):
                calls.append(self._open_call)
                self._open_call = None
        if self._open_call and piece.finish_reason:  # it was cut short
            calls.append(self._open_call)
        reason = self.finish_reason(piece)
        return replace(piece, text=text, reasoning=reasoning, tool_calls=tuple(calls), finish_reason=reason)

    def complete(self, pieces: Sequence[Piece]) -> Completion:
        """Return the whole reply, given all of its pieces."""
        return self.join([self.read(concatenate(pieces))])

    def join(self, pieces: Sequence[Piece]) -> Completion:
        """Return the whole reply, given all that `read` returned."""
        return join_pieces(pieces, self.generation.num_prompt_tokens, self.generation.num_cached_tokens)
