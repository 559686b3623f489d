"""Read the typed parts that a history is made of in the Responses and Messages APIs."""

import base64
import itertools
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from precast.runtime.api.body import Body, Json, convert
from precast.runtime.chat.conversation import Message
from precast.runtime.errors import OptionError

_PACKED = "precast:"


class _Text(Struct):
    text: str


def read_part(given: Json, kind: type[Body], field: str) -> Body:
    """Check one part. Clients send parts back with ids, statuses and nulls, so fields that `kind` lacks are skipped."""
    return convert({name: value for name, value in given.items() if value is not None}, kind, field)


def read_text(content: str | list[Json], types: Collection[str], field: str) -> str:
    """Return content that is a string, or else parts of these types, joined with line breaks."""
    if isinstance(content, str):
        return content
    return "\n".join(read_text_part(part, types, f"{field}[{i}]") for i, part in enumerate(content))


def read_text_part(part: Json, types: Collection[str], field: str) -> str:
    """Return the text of a part, which must be of one of these types."""
    if str(part.get("type")) not in types:
        raise unsupported_part(part.get("type"), types, field)
    return read_part(part, _Text, field).text


def unsupported_part(kind: object, supported: Collection[str], field: str) -> OptionError:
    """Return the error for an image, a file, audio, or the trace of a tool that a provider ran."""
    return OptionError(
        f"{field} is of type {str(kind)[:80]}, which is not supported: the model reads only text. "
        f"Leave it out, or send one of {', '.join(supported)}.",
        field=field,
    )


def refuse_indirect_tool(tool: Mapping[str, object], field: str) -> None:
    """Raise for a function that only a provider's tool search or code sandbox would reach."""
    callers = tool.get("allowed_callers")
    is_hidden = isinstance(callers, list) and "direct" not in callers
    if name := "defer_loading" if tool.get("defer_loading") else "allowed_callers" if is_hidden else None:
        raise OptionError(
            f"{field}.{name} is not supported: the model sees and calls every tool. Leave it out.",
            field=f"{field}.{name}",
        )


def join_turns(messages: Iterable[Message], roles: Collection[str]) -> tuple[Message, ...]:
    """Make one turn of each run of messages from one of these roles."""
    turns: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        if role in roles:
            text = "\n".join(message.text for message in run if message.text)
            reasoning = "\n".join(message.reasoning for message in run if message.reasoning)
            run = [Message(role, text, reasoning, tuple(call for message in run for call in message.calls))]
        turns += run
    return tuple(turns)


def pack_thought(text: str) -> str:
    """Return a thought as the opaque string that clients hand back. It is encoded, and not secret or signed."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_thought(packed: str, field: str) -> str:
    """Return the thought in such a string, or nothing if another provider wrote it."""
    if not packed.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        raise OptionError(f"{field} is damaged. Send it as it was returned, or leave it out.", field=field) from None
