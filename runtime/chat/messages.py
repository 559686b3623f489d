"""Read a conversation from dictionaries in OpenAI's shape, which the Python API and prompt files use too."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from precast.runtime.chat.conversation import Conversation, Message, Tool, ToolChoice
from precast.runtime.errors import OptionError
from precast.runtime.results import ToolCall
from precast.runtime.text.chat import REASONING_FIELDS, flatten_messages

ROLES: dict[str, Any] = {"developer": "system", **{role: role for role in ("system", "user", "assistant", "tool")}}


def read_conversation(
    messages: object,
    *,
    tools: object = None,
    tool_choice: object = "auto",
    parallel_tool_calls: bool = True,
    reasoning_effort: str | None = None,
    thinking_budget: int | None = None,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Conversation:
    """Return the conversation that these fields of `/v1/chat/completions` describe."""
    return Conversation(
        read_messages(messages),
        read_tools(tools or ()),
        read_tool_choice(tool_choice, parallel=parallel_tool_calls),
        chat_template_kwargs or {},
        continue_final_message,
        reasoning_effort,
        thinking_budget,
    )


def read_messages(given: object) -> tuple[Message, ...]:
    """Check a list of messages, and return them typed."""
    return tuple(_message(message, f"messages[{i}]") for i, message in enumerate(flatten_messages(given)))


def read_tools(given: object) -> tuple[Tool, ...]:
    """Check a list of tools. Each has its name, description and parameters under `function`, or at its top."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise OptionError("tools must be a list of objects.", field="tools")
    return tuple(_tool(tool, f"tools[{i}]") for i, tool in enumerate(given))


def read_tool_choice(given: object, *, parallel: bool = True) -> ToolChoice:
    """Read `none`, `auto`, `required`, one named function, or a list of `allowed_tools`."""
    if given == "none" or given == "auto" or given == "required":
        return ToolChoice(given, parallel=parallel)
    if not isinstance(given, Mapping):
        raise OptionError("tool_choice must be none, auto, required or an object.", field="tool_choice")
    if given.get("type") != "allowed_tools":
        return ToolChoice("required", (_tool(given, "tool_choice").name,), parallel=False)
    allowed = given.get("allowed_tools", given)
    mode = allowed.get("mode", "auto") if isinstance(allowed, Mapping) else None
    if mode not in ("auto", "required") or not isinstance(allowed.get("tools"), list):
        raise OptionError("allowed_tools needs a list of tools, and a mode of auto or required.", field="tool_choice")
    return ToolChoice(mode, tuple(_tool(tool, "tool_choice").name for tool in allowed["tools"]), parallel)


def unsupported_tool(kind: object, field: str) -> OptionError:
    """Return the error for a tool that is not a function, such as a provider's own web search."""
    return OptionError(
        f"A tool of type {str(kind)[:80]} is not supported: Precast runs no tools itself, and calls only functions. "
        "Leave it out, or offer it as a function that your program runs.",
        field=field,
    )


def _message(given: Mapping[str, Any], field: str) -> Message:
    if given["role"] not in ROLES:
        raise OptionError(f"{field}.role must be system, developer, user, assistant or tool.", field=f"{field}.role")
    if unsupported := next((name for name in ("audio", "function_call") if given.get(name)), None):
        raise OptionError(f"{field}.{unsupported} is not supported. Leave it out.", field=f"{field}.{unsupported}")
    reasoning = next((given[name] for name in REASONING_FIELDS if isinstance(given.get(name), str)), "")
    calls = _calls(given.get("tool_calls") or (), f"{field}.tool_calls")
    call_id, name = _text(given, "tool_call_id", field), _text(given, "name", field)
    return Message(ROLES[given["role"]], given["content"], reasoning, calls, call_id, name)


def _calls(given: Any, field: str) -> tuple[ToolCall, ...]:
    calls = []
    try:
        for call in given:
            name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
            if not isinstance(name, str):
                raise TypeError
            written = arguments if isinstance(arguments, str) else json.dumps(arguments)
            calls.append(ToolCall(_text(call, "id", field), name, written))
    except (TypeError, KeyError, RecursionError):
        raise OptionError(f"Each of {field} needs a function with a name and JSON arguments.", field=field) from None
    return tuple(calls)


def _tool(given: object, field: str) -> Tool:
    if isinstance(given, Mapping) and given.get("type", "function") != "function":
        raise unsupported_tool(given["type"], field)
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise OptionError(f"{field} must be a function with a name.", field=field)
    # A schema under another name or beside `function` would be skipped, and the tool called with no arguments.
    others = [*function.values(), *(given.values() if isinstance(given, Mapping) else ())]
    is_misplaced = not function.get("parameters") and any(isinstance(x, Mapping) and "properties" in x for x in others)
    if not isinstance(function.get("parameters"), Mapping | None) or "input_schema" in function or is_misplaced:
        raise OptionError(f"{field} must give its JSON schema as an object named parameters.", field=field)
    description = _text(function, "description", field)
    return Tool(function["name"], description, function.get("parameters"), strict=bool(function.get("strict")))


def _text(given: Mapping[str, Any], name: str, field: str) -> str:
    if not isinstance(value := given.get(name) or "", str):
        raise OptionError(f"{field}.{name} must be a string.", field=f"{field}.{name}")
    return value
