"""Split a reply, as it streams, into reasoning, text and tool calls."""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence

from precast.runtime.chat.arguments import Reader, reader_for
from precast.runtime.chat.conversation import NAME_CHARACTERS, Tool
from precast.runtime.chat.events import ArgumentsDelta, CallEnd, CallStart, ReasoningDelta, ReplyEvent, TextDelta
from precast.runtime.chat.format import ReplyFormat, Stage
from precast.runtime.chat.spelling import ID, NAME, escape, pattern, squeeze
from precast.runtime.text.stream import unfinished_marker

Events = Iterator[ReplyEvent]


class ReplyParser:
    """Each state is a method that takes what it can from `_text`, and leaves what may be the start of a marker.

    Calls must have been held to `reply_grammar`. The events add up to the same message however the text is cut.
    """

    def __init__(
        self, format: ReplyFormat, tools: Sequence[Tool], stage: Stage, *, formatted: bool = False, prefill: str = ""
    ) -> None:
        """`formatted` says that the answer has a schema or a pattern: it is kept whole, and a marker in it is data.

        `prefill` is the start of the reply, from the prompt. Its text is not given out again, but a call in it is.
        """
        self._format, self._formatted = format, formatted
        self._tools = {tool.name: tool for tool in tools}
        self._names = "(" + "|".join(map(escape, sorted(self._tools, key=len, reverse=True))) + ")"
        self._triggers = list(format.triggers.values()) if tools and not formatted else []
        self._state: Callable[[], Events] = {"start": self._start, "thinking": self._reasoning}.get(stage, self._answer)
        self._text_open = "" if stage == "text" else format.text_open
        self._starts = format.first_heads(stage)
        self._text = prefill
        self._num_pushed = 0  # characters
        self._last = False
        self._trim = stage == "thinking" or bool(tools and not formatted)  # a grammar keeps SentencePiece's first space
        self._heads = self._compile(self._starts)
        self._reader: Reader | None = None
        self._num_calls = 0

    @property
    def called(self) -> bool:
        """Whether the reply has calls, and all of them are complete."""
        return self._reader is not None and self._reader.done

    def push(self, text: str, *, last: bool = False) -> list[ReplyEvent]:
        """Return the events for this much more text. The `last` push holds nothing back."""
        self._text += text
        self._num_pushed += len(text)
        self._last = last
        events: list[ReplyEvent] = []
        while True:
            state = self._state
            events += state()
            if state == self._state:
                return events

    def _start(self) -> Events:
        reasoning = self._format.reasoning
        text = self._text.lstrip()
        if text.startswith(reasoning.first_markers):
            self._text = text.removeprefix(reasoning.open)
            self._state, self._trim = self._reasoning, True
        elif self._last or not any(marker.startswith(text) for marker in reasoning.first_markers):
            self._state = self._answer
        yield from ()

    def _reasoning(self) -> Events:
        close = self._format.reasoning.close
        text, found = self._take_until([close])
        if text:
            yield ReasoningDelta(text)
        if found:
            self._text = self._text.removeprefix(close)
            self._state, self._trim = self._gap, not self._formatted

    def _gap(self) -> Events:
        gap = self._format.reasoning.gap
        if self._last or len(self._text) >= len(gap):
            self._text, self._state = self._text.removeprefix(gap), self._answer
        yield from ()

    def _answer(self) -> Events:
        """Wait until the reply's start is known to be a call or not."""
        opening = self._text_open
        if self._find_head():
            self._state = self._head
        elif opening and self._text.lstrip().startswith(opening):
            self._text, self._state = self._text.lstrip().removeprefix(opening), self._content
        elif self._last or not ((opening and opening.startswith(self._text.lstrip())) or self._may_be_call()):
            self._state = self._content
        yield from ()

    def _content(self) -> Events:
        text, found = self._take_until(self._triggers, self._format.text_close)
        if text:
            yield TextDelta(text)
        if found:
            self._state, self._heads = self._head, self._compile(self._format.calls.openings)

    def _head(self) -> Events:
        if head := self._find_head():
            calls = self._format.calls
            self._text, self._state = self._text[head.end() :], self._arguments
            self._reader, self._heads = reader_for(calls, self._tools[head[1]]), self._compile(calls.separators)
            self._num_calls += 1
            yield CallStart(self._num_calls - 1, secrets.token_hex(5)[:9], head[1])  # an id that every template takes

    def _arguments(self) -> Events:
        assert self._reader
        text, self._text = self._reader.read(self._text)
        if text:
            yield ArgumentsDelta(self._num_calls - 1, text)
        if self._reader.done:
            self._state = self._head
            yield CallEnd(self._num_calls - 1)

    def _compile(self, heads: Sequence[str]) -> list[re.Pattern[str]]:
        # One name may be the start of another, so a head ends only at a sign that no name has.
        ended = rf"(?=\s*[^\s{NAME_CHARACTERS}])"
        return [re.compile(rf"\s*{pattern(head, self._names)}{ended}") for head in heads if self._tools]

    def _find_head(self) -> re.Match[str] | None:
        return next(filter(None, (head.match(self._text) for head in self._heads)), None)

    def _may_be_call(self) -> bool:
        text = squeeze(self._text)
        for start in self._starts:
            for name in self._tools:
                fixed, has_id, _ = squeeze(start.replace(NAME, name)).partition(ID)
                if fixed.startswith(text) or (has_id and text.startswith(fixed)):
                    return True
        return False

    def _take_until(self, markers: Sequence[str], ending: str = "") -> tuple[str, bool]:
        """Take the text before the first of `markers`, less the whitespace before that, and less a final `ending`."""
        if self._trim:
            self._text = self._text.lstrip()
            self._trim = not self._text
        text = self._text
        start = max(len(text) - self._num_pushed, 0)  # past the prefill
        if places := [text.index(marker) for marker in markers if marker in text]:
            self._text = text[min(places) :]
            return text[start : min(places)].rstrip(), True
        if self._last:
            self._text = ""
            return text[start:].removesuffix(ending), False
        safe = text[: len(text) - unfinished_marker(text, [*markers, ending + "\0"])]
        safe = safe.rstrip() if markers else safe
        self._text = text[len(safe) :]
        return safe[start:], False
