"""Read `system` and the content blocks of `messages` into a conversation's messages."""

import json
from typing import Literal

from msgspec import Struct

from precast.runtime.api.body import Json
from precast.runtime.api.parts import join_turns, read_part, read_text, read_text_part, unpack_thought, unsupported_part
from precast.runtime.chat.conversation import Message
from precast.runtime.results import ToolCall

Role = Literal["system", "user", "assistant"]

BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}


class _Turn(Struct):
    role: Role
    content: str | list[Json]


class _ToolUse(Struct):
    id: str
    name: str
    input: Json


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class _Thinking(Struct):
    thinking: str = ""
    signature: str = ""


def read_history(system: str | list[Json], turns: list[Json]) -> tuple[Message, ...]:
    """Return at least one message for each turn, except that consecutive turns of one role are joined."""
    instructions = read_text(system, ("text",), "system")
    messages = [Message("system", instructions)] if instructions else []
    for i, given in enumerate(turns):
        turn = read_part(given, _Turn, f"messages[{i}]")
        content = turn.content or ""
        if isinstance(content, str):
            messages.append(Message(turn.role, content))
        else:
            messages += [_block(block, turn.role, f"messages[{i}].content[{j}]") for j, block in enumerate(content)]
    return join_turns(messages, BLOCK_TYPES)


def _block(block: Json, role: Role, field: str) -> Message:
    kind = block.get("type")
    if kind not in BLOCK_TYPES[role]:
        raise unsupported_part(kind, BLOCK_TYPES[role], field)
    if kind == "text":
        return Message(role, read_text_part(block, ("text",), field))
    if kind == "tool_use":
        use = read_part(block, _ToolUse, field)
        return Message(role, calls=(ToolCall(use.id, use.name, json.dumps(use.input, ensure_ascii=False)),))
    if kind == "tool_result":
        result = read_part(block, _ToolResult, field)
        text = read_text(result.content, ("text",), f"{field}.content")
        failed = result.is_error or result.status == "failed"  # no template has a place for this but the text
        return Message("tool", f"Error: {text}" if failed else text, call_id=result.tool_use_id)
    thought = read_part(block, _Thinking, field)  # a redacted thought is another provider's, and reads as empty
    return Message(role, reasoning=thought.thinking or unpack_thought(thought.signature, f"{field}.signature"))
