"""The description of how one model writes its replies and reads its history.

    reply = [reasoning.open thought reasoning.close] (calls | text_open text [calls | text_close])
    calls = (start | opening) arguments (separator arguments)* closing [end]

The grammar, the parser and the writing of history all follow it, so they cannot disagree.
"""

import functools
from dataclasses import dataclass
from typing import Any, Literal

from precast.runtime.chat.spelling import ID, MARKER, NAME, squeeze, trigger

Stage = Literal["start", "thinking", "answer", "text"]
"""How far a prompt has taken the reply: nowhere, into the thought, past the thought, or past `text_open` too."""


@dataclass(frozen=True)
class Notation:
    """How values are written: as JSON, as Python literals, or with bare keys and strings between `quote` markers."""

    kind: Literal["json", "python", "quoted"]
    quote: str = ""


JSON, PYTHON = Notation("json"), Notation("python")


@dataclass(frozen=True)
class Tags:
    """Each argument is `key_open`, its key, `string_open` or one of `other_opens`, its value, `padding` and `close`.

    A string is written as it is, so only the tool's schema tells the string 1 from the number.
    """

    key_open: str
    string_open: str
    other_opens: tuple[str, ...]
    padding: str
    close: str
    wrapper: tuple[str, str] | None = None  # what is put around a string with markup in it, as XML's CDATA is

    @property
    def marks_strings(self) -> bool:
        """Whether the text before a value says if it is a string."""
        return self.string_open not in self.other_opens


@dataclass(frozen=True)
class CallFormat:
    """The text around calls' arguments. Each tuple lists spellings of one thing, of which history uses the first."""

    starts: tuple[str, ...]  # up to the first arguments, in a reply with no text
    openings: tuple[str, ...]  # the same after text; none if calls cannot follow text
    separators: tuple[str, ...]  # none if a reply holds only one call
    closings: tuple[str, ...]
    notation: Notation = JSON
    tags: Tags | None = None
    keywords: bool = False  # the arguments are `(key=value, ...)`
    end: str = ""  # what ends a turn with calls, where that differs from other turns


@dataclass(frozen=True)
class Reasoning:
    """The markers around a thought. A model that is not `known` to think gets no room for it under a grammar."""

    open: str = "<think>"
    close: str = "</think>"
    gap: str = ""  # the whitespace between the thought and the answer
    known: bool = False

    @property
    def first_markers(self) -> tuple[str, ...]:
        """The markers that may start a reply. Some models skip their thought by closing it at once."""
        return (self.open, self.close) if self.known else (self.open,)


@dataclass(frozen=True)
class History:
    """What the template can be given. What it cannot is written into the text of messages."""

    system: bool = True
    later_system: bool = True  # a system message that is not the first message
    reasoning_key: str | None = None
    system_with_results: bool = True  # Mistral's old templates drop the system message once a tool has answered
    tools: bool = False
    calls: bool = False
    results: bool = False
    text_with_calls: bool = True
    arguments_as_text: bool = False
    escapes_strings: bool = True
    short_ids: bool = False  # it insists on nine letters and digits


@dataclass(frozen=True)
class ReplyFormat:
    """All that was learned from a template. `problem` says why one that has tools gets the fallback's calls."""

    calls: CallFormat
    origin: Literal["template", "table", "fallback"]
    reasoning: Reasoning = Reasoning()
    history: History = History()
    text_open: str = ""
    text_close: str = ""
    text_end: str = ""  # the template's end of turn
    problem: str | None = None

    @functools.cached_property
    def triggers(self) -> dict[str, str]:
        """For each opening, the text by which it is told from prose."""
        return {opening: trigger(opening, self.text_close + self.text_end) for opening in self.calls.openings}

    @functools.cached_property
    def fixed_text(self) -> str:
        """All the text that the parser looks for. A control token that is part of it has to stay visible."""
        calls, tags = self.calls, self.calls.tags
        texts = [self.reasoning.open, self.reasoning.close, self.text_open, self.text_close, calls.notation.quote]
        texts += [*calls.starts, *calls.openings, *calls.separators, *calls.closings, calls.end]
        if tags:
            texts += [tags.key_open, tags.string_open, *tags.other_opens, tags.close, *(tags.wrapper or ())]
        return "\n".join(texts)

    def first_heads(self, stage: Stage) -> tuple[str, ...]:
        """Return the spellings with which a call may begin at once, in a reply that starts at `stage`."""
        return (self.calls.openings if stage == "text" else ()) or self.calls.starts

    def stage(self, prompt_end: str) -> Stage:
        """Return how far a prompt that ends with this text has taken the reply."""
        end = squeeze(prompt_end)
        if end.endswith(squeeze(self.reasoning.open)):
            return "thinking"
        if self.text_open and end.endswith(squeeze(self.text_open)):
            return "text"
        return "answer" if end.endswith(squeeze(self.reasoning.open + self.reasoning.close)) else "start"

    def summary(self) -> dict[str, Any]:
        """Return what `precast inspect` shows."""
        calls, reasoning = self.calls, self.reasoning
        example = f"{calls.starts[0]}ARGUMENTS{calls.closings[0]}".replace(NAME, "NAME").replace(ID, "ID")
        return {
            "origin": self.origin,
            "problem": self.problem,
            "call": example,
            "arguments": "tagged" if calls.tags else calls.notation.kind,
            "parallel_calls": bool(calls.separators),
            "reasoning": f"{reasoning.open}THOUGHT{reasoning.close}" if reasoning.known else None,
            "reasoning_key": self.history.reasoning_key,
            "system_role": self.history.system,
            "markers": sorted(set(MARKER.findall(self.fixed_text))),
        }
