"""Write a conversation as the messages and variables that one template can render."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from precast.runtime.chat import fallback
from precast.runtime.chat.conversation import Conversation, Message, Tool
from precast.runtime.chat.format import CallFormat, History, ReplyFormat
from precast.runtime.chat.spelling import NAME
from precast.runtime.results import ToolCall
from precast.runtime.text.markers import trusted

Json = dict[str, Any]


def write_history(conversation: Conversation, format: ReplyFormat) -> tuple[list[Json], Json]:
    """Return the messages and the variables to give `Tokenizer.encode_chat`."""
    history = format.history
    if conversation.tools and history.results and not history.system_with_results:
        history = replace(history, system=False)
    # A choice among the tools still shows them all, so that the prompt's start stays in the prefix cache.
    tools = () if conversation.choice.mode == "none" else conversation.tools
    messages = list(_name_results(conversation.messages))
    if history.calls and not format.calls.separators:
        messages = list(_one_call_a_turn(messages))
    if not history.results:
        messages = list(_results_as_text(messages))
    if tools and not history.tools:
        own = [messages.pop(0).text] if messages[0].role == "system" else []
        messages.insert(0, Message("system", "\n\n".join([*own, fallback.instructions(tools, format.calls)])))
    # A template that shows calls is left as it is. A model that thinks would learn from the example not to.
    if tools and not history.calls and not format.reasoning.known:
        if history.tools and messages[0].role == "system":
            messages[0] = replace(messages[0], text=f"{messages[0].text}\n\n{fallback.reminder(format)}")
        messages = _with_plain_exchange(messages, fallback.after_example(tools, format))
    described = [describe_tool(tool) for tool in tools] if history.tools else []
    written = [_write(message, format) for message in _place_system(messages, history)]
    return written, {**conversation.variables, "tools": described or None}


def describe_tool(tool: Tool) -> Json:
    """Return a tool as templates expect it, with the fields that they read unchecked."""
    parameters = {key: value for key, value in (tool.parameters or {}).items() if value is not None}
    parameters.setdefault("type", "object")
    parameters.setdefault("properties", {})
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _name_results(messages: Sequence[Message]) -> Iterator[Message]:
    names: dict[str, str] = {}
    for message in messages:
        names |= {call.id: call.name for call in message.calls}
        yield replace(message, name=names.get(message.call_id, message.name)) if message.role == "tool" else message


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Give each of several calls a turn of its own, just before its result."""
    waiting: list[Message] = []
    for message in messages:
        if message.role != "tool":
            yield from waiting
            waiting = []
        if len(message.calls) > 1:
            first, *others = message.calls
            waiting = [replace(message, calls=(first,)), *(Message("assistant", calls=(call,)) for call in others)]
            continue
        if waiting:
            ids = [turn.calls[0].id for turn in waiting]
            yield waiting.pop(ids.index(message.call_id) if message.call_id in ids else 0)
        yield message
    yield from waiting


def _results_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Report results in a user's message, together with what the user says next, since roles may have to alternate."""
    for from_outside, group in itertools.groupby(messages, lambda message: message.role in ("tool", "user")):
        run = list(group)
        if from_outside and (returned := [(each.name, each.text) for each in run if each.role == "tool"]):
            said = [each.text for each in run if each.role == "user"]
            yield Message("user", "\n\n".join([fallback.results(returned), *said]))
        else:
            yield from run


def _with_plain_exchange(messages: list[Message], ending: Message) -> list[Message]:
    """Put the example before the first turn, unless that is the assistant's, since roles may have to alternate."""
    system = list(itertools.takewhile(lambda message: message.role == "system", messages))
    turns = messages[len(system) :]
    if not turns or turns[0].role != "user":
        return messages
    return [*system, *fallback.PLAIN_EXCHANGE, ending, *turns]


def _place_system(messages: Sequence[Message], history: History) -> list[Message]:
    """Join a system message that the template would refuse or drop to a neighbour."""
    placed: list[Message] = []
    joinable = False
    for message in messages:
        refused = message.role == "system" and not (history.system and (history.later_system or not placed))
        if refused:
            message = replace(message, role="system" if placed and placed[-1].role == "system" else "user")
        if (refused or joinable) and placed and placed[-1].role == message.role:
            message = replace(message, text=f"{placed.pop().text}\n\n{message.text}")
        placed.append(message)
        joinable = refused
    return placed


def _write(message: Message, format: ReplyFormat) -> Json:
    history = format.history
    written: Json = {"role": message.role, "content": message.text}
    if message.name:
        written["name"] = message.name
    if message.role == "tool":
        written["tool_call_id"] = _call_id(message.call_id, history)
    if message.reasoning and history.reasoning_key:
        written[history.reasoning_key] = message.reasoning
    if message.calls and history.calls:
        written["tool_calls"] = [_write_call(call, history) for call in message.calls]
        written["content"] = message.text if history.text_with_calls else ""
    elif message.calls:
        written["content"] = "\n".join(filter(None, [message.text, _spell_calls(message.calls, format.calls)]))
    return written


def _write_call(call: ToolCall, history: History) -> Json:
    arguments = _arguments(call)
    if not history.escapes_strings:
        arguments = {key: _escape(value) if isinstance(value, str) else value for key, value in arguments.items()}
    given = json.dumps(arguments, ensure_ascii=False) if history.arguments_as_text else arguments
    return {"id": _call_id(call.id, history), "type": "function", "function": {"name": call.name, "arguments": given}}


def _spell_calls(calls: Sequence[ToolCall], format: CallFormat) -> str:
    text = ""
    for call in calls:
        head = (format.separators if text else format.starts)[0]
        text += call.name.join(map(trusted, head.split(NAME)))
        if format.keywords:
            values = {
                key: json.dumps(x, ensure_ascii=False) if isinstance(x, str) else repr(x)
                for key, x in _arguments(call).items()
            }
            text += "(" + ", ".join(f"{key}={value}" for key, value in values.items()) + ")"
        else:
            text += json.dumps(_arguments(call), ensure_ascii=False)
    return text + trusted(format.closings[0])


def _arguments(call: ToolCall) -> Json:
    """Return a call's arguments, or none if it was cut short: refusing it would end the conversation for good."""
    try:
        arguments = json.loads(call.arguments)
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape may spell half of a surrogate pair
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _escape(text: str) -> str:
    return re.sub(r"""[\\']""", r"\\\g<0>", text).replace("\n", "\\n")


def _call_id(id: str, history: History) -> str:
    if history.short_ids and not re.fullmatch("[A-Za-z0-9]{9}", id):
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
    return id
