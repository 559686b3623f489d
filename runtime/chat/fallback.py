"""What a model is told, and how it calls, where its template has no tools that we understand or never shows a call.

All of the wording is here. It shows no made-up name or argument, since small models copy those.
Measure any change to it with `benchmarks/agents.py --tuning`.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from precast.runtime.chat.conversation import Message, Tool
from precast.runtime.chat.format import CallFormat, ReplyFormat
from precast.runtime.chat.spelling import ID, NAME
from precast.runtime.text.markers import trusted

_CALL = f'{{"name": "{NAME}", "arguments": '
_LIST, _BLOCK = f"<tool_call>[{_CALL}", f"<tool_call>\n{_CALL}"
BLOCKS = CallFormat((_BLOCK, _CALL), (_BLOCK,), (f"}}\n</tool_call>\n{_BLOCK}",), ("}\n</tool_call>",))
CALLS = CallFormat(
    starts=(_LIST, _BLOCK, _CALL, f"[{_CALL}"),
    openings=(_LIST, _BLOCK),
    separators=(f"}}, {_CALL}", *BLOCKS.separators),
    closings=("}]</tool_call>", *BLOCKS.closings),
)
"""A list is taught. A block for each call is understood too, and so is a reply that leaves out the first marker."""

PLAIN_EXCHANGE = (Message("user", "What is the largest ocean?"), Message("assistant", "The Pacific."))
"""Small models call a tool for any question, whatever they are told, until they have seen one answered without."""


def without_tools(format: ReplyFormat) -> ReplyFormat:
    """Return a format in which the template sees no tools, calls or results, but only text."""
    history = replace(format.history, tools=False, calls=False, results=False)
    calls = replace(CALLS, end=format.text_close)  # calls that are written as text end as text does
    return replace(format, calls=calls, origin="fallback", history=history)


def instructions(tools: Sequence[Tool], calls: CallFormat) -> str:
    """Return the text that is added to the system message."""
    described = [{"name": x.name, "description": x.description, "parameters": x.parameters or {}} for x in tools]
    if calls.starts == CALLS.starts:
        how = 'a JSON list of calls, each with its "name" and its "arguments", between <tool_call> and </tool_call>'
    else:  # the template shows calls, but leaves the listing of tools to the system message
        how = f"{calls.starts[0]}ARGUMENTS{calls.closings[0]}".replace(NAME, "NAME").replace(ID, "0")
        how += " with its NAME, and its ARGUMENTS as a JSON object"
    return (
        f"You have access to the following tools:\n<tools>{json.dumps(described, ensure_ascii=False)}</tools>\n\n"
        f"If a tool fits the request, you MUST call it: write {trusted(how)}, and no other text. "
        "Never guess what a tool would return. If no tool fits, answer without one."
    )


def after_example(tools: Sequence[Tool], format: ReplyFormat) -> Message:
    """Return the message that ends the example. Without it, a model takes the example's question for the user's.

    After it, a model that was not trained on a list of tools stops calling, or makes up names, unless told again.
    """
    text = "That was an example. The conversation starts now."
    if not format.history.tools:
        names = ", ".join(tool.name for tool in tools)
        text += f" If a tool ({names}) fits the request, you MUST call it, starting with {_marker(format)}."
    return Message("system", text)


def reminder(format: ReplyFormat) -> str:
    """Return the text that is added to a system message which may have replaced the template's own on how to call."""
    return f"To call a tool, start with {_marker(format)}. If no tool fits, answer without one."


def results(returned: Sequence[tuple[str, str]]) -> str:
    """Return the user's message that reports what each tool, given by name, returned."""
    lines = [f"The tool {name} returned: {text}" if name else f"The tool returned: {text}" for name, text in returned]
    advice = "Do not repeat that call. Unless you need another, tell me in plain words what it returned."
    return "\n".join([*lines, advice])


def _marker(format: ReplyFormat) -> str:
    return trusted(format.triggers[format.calls.openings[0]])
