"""Render made-up conversations through a template. Each word in them occurs nowhere else, so it can be found again."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from precast.runtime.chat.conversation import Tool
from precast.runtime.chat.history import describe_tool
from precast.runtime.errors import PrecastError
from precast.runtime.text.chat import ChatTemplate

SYSTEM, QUESTION, FOLLOW_UP, TEXT, THOUGHT, RESULT = "Zqsystem", "Zqask", "Zqmore", "Zqtext", "Zqthought", "Zqresult"
NAMES, IDS = ("zqfirst", "zqsecond"), ("zqcallid1", "zqcallid2")
STRINGS = {"zqa": "Zqone", "zqb": "Zqtwo"}
AWKWARD = 'Zq <&> "é"\n\\ Zq'
TYPED = {"zqc": 731, "zqd": 7.25, "zqe": True, "zqg": ["Zqitem"], "zqh": {"zqi": 2}}
"""Keys are in alphabetical order, since some templates sort them."""

_TYPES = ("string", "string", "integer", "number", "boolean", "array", "object")
_PROPERTIES = {key: {"type": kind, "description": "-"} for key, kind in zip(STRINGS | TYPED, _TYPES, strict=True)}
TOOLS = tuple(Tool(name, "-", {"type": "object", "properties": _PROPERTIES, "required": []}) for name in NAMES)
USER = {"role": "user", "content": QUESTION}

Turn = Mapping[str, Any]


@dataclass(frozen=True)
class Probe:
    """A template, and the way that probes are put to it."""

    template: ChatTemplate
    tools: bool = False
    arguments_as_text: bool = False

    def render(self, messages: Sequence[Turn], *, prompt: bool = False, thinking: bool = True) -> str:
        """Return the rendered conversation, or an empty string if the template refuses it."""
        try:
            return self._render(messages, prompt, thinking)
        except PrecastError:
            return ""

    def refusal(self, messages: Sequence[Turn]) -> str | None:
        """Return the template's reason for refusing a conversation, if it does."""
        try:
            self._render(messages, False, True)
        except PrecastError as error:
            return str(error.__cause__ or error)[:200]
        return None

    def after_question(self, *messages: Turn, thinking: bool = True) -> str:
        """Return what follows the user's question: these messages, or else the generation prompt."""
        return self.render([USER, *messages], prompt=not messages, thinking=thinking).partition(QUESTION)[2]

    def shows_calls(self) -> bool:
        """Return whether the template renders a call's arguments."""
        return STRINGS["zqa"] in self.after_question(self.calling(STRINGS))

    def calling(self, *arguments: Mapping[str, Any], ids: Sequence[str] = IDS, **fields: str) -> Turn:
        """Return an assistant's message with one call for each of `arguments`."""
        given = [json.dumps(each) if self.arguments_as_text else each for each in arguments]
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": each}}
            for id, name, each in zip(ids, NAMES, given, strict=False)
        ]
        return {"role": "assistant", "content": "", "tool_calls": calls, **fields}

    def _render(self, messages: Sequence[Turn], prompt: bool, thinking: bool) -> str:
        tools = [describe_tool(tool) for tool in TOOLS] if self.tools else None
        switches = {"enable_thinking": thinking, "thinking": thinking}
        return self.template.render(messages, tools=tools, add_generation_prompt=prompt, **switches)


def answering(**fields: str) -> Turn:
    """Return an assistant's message with text."""
    return {"role": "assistant", "content": TEXT, **fields}


def result(id: str = IDS[0]) -> Turn:
    """Return the result of the first call."""
    return {"role": "tool", "content": RESULT, "tool_call_id": id, "name": NAMES[0]}
