"""The events that a reply is made of. Calls never overlap, and each one's `index` counts from 0."""

from collections.abc import Iterable
from dataclasses import dataclass

from precast.runtime.chat.conversation import Message
from precast.runtime.results import ToolCall


@dataclass(frozen=True)
class TextDelta:
    """More of the answer."""

    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    """More of the thinking that comes before the answer."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """A call begins."""

    index: int
    id: str
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """More of a call's arguments, as JSON text whatever notation the model wrote them in."""

    index: int
    text: str


@dataclass(frozen=True)
class CallEnd:
    """A call's arguments are complete. A call that is cut short has no such event."""

    index: int


ReplyEvent = TextDelta | ReasoningDelta | CallStart | ArgumentsDelta | CallEnd


def join_events(events: Iterable[ReplyEvent]) -> Message:
    """Return the assistant's message that these events add up to."""
    text, reasoning = [], []
    calls: list[tuple[CallStart, list[str]]] = []
    for event in events:
        if isinstance(event, TextDelta):
            text.append(event.text)
        elif isinstance(event, ReasoningDelta):
            reasoning.append(event.text)
        elif isinstance(event, CallStart):
            calls.append((event, []))
        elif isinstance(event, ArgumentsDelta):
            calls[event.index][1].append(event.text)
    joined = tuple(ToolCall(start.id, start.name, "".join(parts)) for start, parts in calls)
    return Message("assistant", "".join(text), "".join(reasoning), joined)
