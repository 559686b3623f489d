"""Split a chat reply, as it streams, into reasoning, content and tool calls."""

import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from precast.runtime.server.tools import CallFormat
from precast.runtime.text.markers import THINK_CLOSE, THINK_OPEN
from precast.runtime.text.stream import unfinished_marker

Delta = dict[str, Any]
CALL_HEAD = re.compile(r'\{"name": "([^"]+)", "\w+": ')  # the grammar allows no other spelling


class ReplyParser:
    """Each state is a method that takes what it can from `_text`, and leaves what may be the start of a marker."""

    def __init__(self, *, thinking: bool, calls: CallFormat | None, free_text: bool) -> None:
        """`free_text` is off under a grammar: then a call can only open the reply, and a marker inside it is data."""
        self._calls, self._free_text = calls, free_text
        self._state: Callable[[], Iterator[Delta]] = self._reasoning if thinking else self._start
        self._text, self._last, self._trim, self._has_content = "", False, thinking, False
        self._depth, self._in_string, self._escaped = 0, False, False
        self.num_calls = 0
        self.inside_call = False

    def push(self, text: str, *, last: bool) -> list[Delta]:
        """OpenAI deltas for this much more text."""
        self._text, self._last = self._text + text, last
        deltas: list[Delta] = []
        while True:
            state = self._state
            deltas += state()
            if state == self._state:
                return deltas

    def _start(self) -> Iterator[Delta]:
        opening = self._text.lstrip()
        if opening.startswith(THINK_OPEN):
            self._text, self._state, self._trim = opening.removeprefix(THINK_OPEN), self._reasoning, True
        elif self._last or not THINK_OPEN.startswith(opening):
            self._state = self._content
        yield from ()

    def _reasoning(self) -> Iterator[Delta]:
        text, found = self._take_until(THINK_CLOSE)
        if text:
            yield {"reasoning_content": text, "reasoning": text}  # clients know it by one name or the other
        if found:
            self._text, self._state, self._trim = self._text.removeprefix(THINK_CLOSE), self._content, self._free_text

    def _content(self) -> Iterator[Delta]:
        text, found = self._take_until(self._calls.trigger if self._calls else None)
        if found and not self._free_text and (text or self._has_content):
            self._calls, text, self._text, found = None, text + self._text, "", False
        if text:
            self._has_content = True
            yield {"content": text}
        if found:
            self._state = self._call_head

    def _call_head(self) -> Iterator[Delta]:
        if head := CALL_HEAD.search(self._text):
            self._text, self._state, self.inside_call = self._text[head.end() :], self._arguments, True
            self.num_calls += 1
            identifier = secrets.token_hex(5)[:9]  # Mistral's template insists on nine letters and digits
            function = {"name": head[1], "arguments": ""}
            yield {
                "tool_calls": [
                    {"index": self.num_calls - 1, "id": identifier, "type": "function", "function": function}
                ]
            }

    def _arguments(self) -> Iterator[Delta]:
        end = len(self._text)
        for place, character in enumerate(self._text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    end, self._state, self.inside_call = place + 1, self._call_head, False
                    break
        text, self._text = self._text[:end], self._text[end:]
        if text:
            yield {"tool_calls": [{"index": self.num_calls - 1, "function": {"arguments": text}}]}

    def _take_until(self, marker: str | None) -> tuple[str, bool]:
        if self._trim:
            self._text = self._text.lstrip()
            self._trim = not self._text
        found = marker is not None and marker in self._text
        if marker and found:
            end = self._text.index(marker)
        else:
            end = len(self._text) - (unfinished_marker(self._text, [marker]) if marker and not self._last else 0)
        text, self._text = self._text[:end], self._text[end:]
        return text, found


def merge_deltas(deltas: list[Delta]) -> Delta:
    """The message that a stream of deltas adds up to."""
    message: Delta = {"role": "assistant"}
    for key in ("content", "reasoning_content", "reasoning"):
        if text := "".join(delta.get(key, "") for delta in deltas):
            message[key] = text
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if "id" in call:
            message.setdefault("tool_calls", []).append(
                {"id": call["id"], "type": "function", "function": call["function"]}
            )
        else:
            message["tool_calls"][-1]["function"]["arguments"] += call["function"]["arguments"]
    return {"content": None if "tool_calls" in message else "", **message}
