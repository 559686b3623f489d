"""What a model is told, and how it calls, when its template has no tools that we understand.

All of the wording is here. It shows no made-up name or argument, since small models copy those.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from precast.runtime.chat.conversation import Tool
from precast.runtime.chat.format import CallFormat, ReplyFormat
from precast.runtime.chat.spelling import ID, NAME
from precast.runtime.text.markers import trusted

_HEAD = f'<tool_call>\n{{"name": "{NAME}", "arguments": '
CALLS = CallFormat((_HEAD,), (_HEAD,), (f"}}\n</tool_call>\n{_HEAD}",), ("}\n</tool_call>",))


def without_tools(format: ReplyFormat) -> ReplyFormat:
    """Return a format in which the template sees no tools, calls or results, but only text."""
    history = replace(format.history, tools=False, calls=False, results=False)
    calls = replace(CALLS, end=format.text_close)  # calls that are written as text end as text does
    return replace(format, calls=calls, origin="fallback", history=history)


def instructions(tools: Sequence[Tool], calls: CallFormat) -> str:
    """Return the text that is added to the system message."""
    described = ({"name": x.name, "description": x.description, "parameters": x.parameters or {}} for x in tools)
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in described)
    if calls.starts == CALLS.starts:
        how = 'a JSON object with its "name" and its "arguments" between <tool_call> and </tool_call>.'
    else:  # the template shows calls, but leaves the listing of tools to the system message
        how = f"{calls.starts[0]}ARGUMENTS{calls.closings[0]}".replace(NAME, "NAME").replace(ID, "0")
        how += " with its NAME, and its ARGUMENTS as a JSON object."
    return (
        f"You can call these tools:\n{listing}\nTo call one, write {trusted(how)} If no tool fits, answer without one."
    )


def results(returned: Sequence[tuple[str, str]]) -> str:
    """Return the user's message that reports what each tool, given by name, returned."""
    lines = [f"The tool {name} returned: {text}" if name else f"The tool returned: {text}" for name, text in returned]
    return "\n".join([*lines, "If that is enough, answer my question in plain words, using this result."])
