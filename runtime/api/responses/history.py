"""Read a request's input items, and the stored responses that it refers to, into messages."""

from typing import Literal

import msgspec
from msgspec import Struct

from precast.runtime.api import limits
from precast.runtime.api.body import Json
from precast.runtime.api.errors import NotStoredError
from precast.runtime.api.job import Context
from precast.runtime.api.parts import read_part, read_text, unpack_thought, unsupported_part
from precast.runtime.api.responses.output import locate_item
from precast.runtime.api.store import StoredResponse
from precast.runtime.chat.conversation import Message
from precast.runtime.chat.messages import ROLES
from precast.runtime.errors import OptionError
from precast.runtime.results import ToolCall

ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning", "item_reference")
TEXT_TYPES = ("input_text", "output_text", "text")


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class _Call(Struct):
    call_id: str
    name: str
    arguments: str


class _Output(Struct):
    output: str | list[Json]
    call_id: str = ""
    name: str = ""


class _Reasoning(Struct):
    id: str = ""
    content: list[Json] = []
    summary: list[Json] = []
    encrypted_content: str = ""


class _Reference(Struct):
    id: str


class _Outputs(Struct):
    output: list[Json]


class HistoryReader:
    """Reads for one request, and bounds how much that request takes from the store."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._outputs: dict[str, list[Json]] = {}
        self._num_bytes = 0

    def earlier(self, response_id: str | None) -> list[Message]:
        """Return the messages of a stored response and of all those before it."""
        field = "previous_response_id"
        turns = []
        while response_id is not None:
            if not (stored := self._find(response_id)):
                raise NotStoredError(f"Previous response {response_id[:80]}", field, "previous_response_not_found")
            self._count(len(stored.messages), field)
            turns.append(msgspec.json.decode(stored.messages, type=list[Message]))
            response_id = stored.previous_id
        return [message for turn in reversed(turns) for message in turn]

    def read(self, given: str | list[Json]) -> list[Message]:
        """Return a message for each item of `input`."""
        if isinstance(given, str):
            return [Message("user", given)]
        return [self._item(item, f"input[{i}]") for i, item in enumerate(given)]

    def _item(self, item: Json, field: str) -> Message:
        kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
        if kind == "message":
            message = read_part(item, _Message, field)
            return Message(ROLES[message.role], read_text(message.content, TEXT_TYPES, f"{field}.content"))
        if kind == "function_call":
            call = read_part(item, _Call, field)
            return Message("assistant", calls=(ToolCall(call.call_id, call.name, call.arguments),))
        if kind == "function_call_output":
            result = read_part(item, _Output, field)
            text = read_text(result.output, TEXT_TYPES, f"{field}.output")
            return Message("tool", text, call_id=result.call_id, name=result.name)
        if kind == "reasoning":
            reasoning = read_part(item, _Reasoning, field)
            thought = _thought(reasoning, field)
            if not thought and (stored := self._stored_item(reasoning.id, field)):  # some clients keep only its id
                thought = _thought(read_part(stored, _Reasoning, field), field) if stored["type"] == kind else ""
            return Message("assistant", reasoning=thought)
        if kind == "item_reference":
            item_id = read_part(item, _Reference, field).id
            if not (stored := self._stored_item(item_id, field)):
                raise NotStoredError(f"Item {item_id[:80]}", field, "item_not_found")
            return self._item(stored, field)
        raise unsupported_part(kind, ITEM_TYPES, field)

    def _stored_item(self, item_id: str, field: str) -> Json | None:
        if not (place := locate_item(item_id)):
            return None
        response_id, index = place
        if response_id not in self._outputs and (stored := self._find(response_id)):
            self._count(len(stored.response), field)
            self._outputs[response_id] = msgspec.json.decode(stored.response, type=_Outputs).output
        output = self._outputs.get(response_id, [])
        if index >= len(output) or output[index]["id"] != item_id:
            return None
        self._count(len(msgspec.json.encode(output[index])), field)
        return output[index]

    def _find(self, response_id: str) -> StoredResponse | None:
        store = self._context.store
        return store.get(self._context.api_key, response_id) if store else None

    def _count(self, num_bytes: int, field: str) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > limits.MAX_RECALLED_BYTES:
            raise OptionError(
                f"{field} takes the request past {limits.MAX_RECALLED_BYTES >> 20} MiB of stored responses. "
                "Send a shorter history as input.",
                field=field,
            )


def _thought(item: _Reasoning, field: str) -> str:
    return (
        read_text(item.content, ("reasoning_text",), f"{field}.content")
        or unpack_thought(item.encrypted_content, f"{field}.encrypted_content")
        or read_text(item.summary, ("summary_text",), f"{field}.summary")
    )
