"""Tool calls: how a model writes them, how it is told of its tools, and the grammar that it is held to."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from precast.runtime.errors import OptionError
from precast.runtime.server.formats import Rule
from precast.runtime.server.protocol import ChatBody, Function, Tool
from precast.runtime.text.chat import flatten_message
from precast.runtime.text.grammar import json_rule, literal
from precast.runtime.text.markers import trusted

MAX_CALLS = 16  # in one reply
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening`, then `{"name": ..., "<key>": ...}` objects with `separator` between, then `closing`."""

    trigger: str  # the start of the calls, by which they are told from text
    opening: str
    separator: str | None  # None if a reply holds only one call
    closing: str
    key: str = "arguments"


TAGGED = CallFormat("<tool_call>", "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
NATIVE_FORMATS = {
    "<|tool_call|>": CallFormat("<|tool_call|>", "<|tool_call|>[", ", ", "]"),  # Granite 3
    "<tool_call>[": CallFormat("<tool_call>", "<tool_call>[", ", ", "]"),
    "[TOOL_CALLS]": CallFormat("[TOOL_CALLS]", "[TOOL_CALLS][", ", ", "]"),  # Mistral
    "<tool_call>": TAGGED,  # Qwen, Hermes, SmolLM3
    '"parameters": ': CallFormat('{"name": "', "", None, "", "parameters"),  # Llama 3
}
"""By a text that gives the format away in a chat template."""

NOT_JSON = ("<function=", "<arg_key>", "[ARGS]")
INSTRUCTIONS = """You can call these tools:
{tools}
To call one, write:
{example}"""
EXAMPLE = TAGGED.opening + """{"name": "the tool's name", "arguments": {"an argument": "its value"}}""" + TAGGED.closing


def native_format(template: str) -> CallFormat | None:
    """The format that a chat template teaches, if it is one of those above."""
    if "tools" not in template or any(text in template for text in NOT_JSON):
        return None
    return next((format for text, format in NATIVE_FORMATS.items() if text in template), None)


def offered_tools(body: ChatBody) -> list[Function]:
    """The tools that the model may call."""
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise OptionError("Two tools have the same name. Rename one.", field="tools")
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise OptionError("tool_choice asks for a tool that is not in tools. Add it there.", field="tool_choice")
    return [] if choice == "none" else functions


def describe_tools(tools: list[Tool]) -> list[dict[str, Any]]:
    """As templates expect them."""
    shown = (
        {key: value for key, value in msgspec.structs.asdict(tool.function).items() if value is not None}
        for tool in tools
    )
    return [{"type": "function", "function": function} for function in shown]


def read_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As templates expect them: text content, the usual roles, and arguments as objects rather than JSON text."""
    read = []
    for number, given in enumerate(messages):
        field = f"messages[{number}]"
        message = {key: value for key, value in flatten_message(given, field).items() if value is not None}
        message["role"] = "system" if message["role"] == "developer" else message["role"]
        if message["role"] not in ("system", "user", "assistant", "tool"):
            raise OptionError(
                f"{field}.role must be system, developer, user, assistant or tool.", field=f"{field}.role"
            )
        for unsupported in {"audio", "function_call"} & set(message):
            raise OptionError(f"{field}.{unsupported} is not supported. Leave it out.", field=f"{field}.{unsupported}")
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _read_calls(calls, f"{field}.tool_calls")
        read.append(message)
    return read


def _read_calls(calls: Any, field: str) -> list[dict[str, Any]]:
    try:
        read = []
        for call in calls:
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            read.append({**call, "function": {"name": name, "arguments": arguments}})
        return read
    except (TypeError, KeyError, ValueError, RecursionError):
        raise OptionError(f"Each of {field} needs a function with a name and JSON arguments.", field=field) from None


def spell_out(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools: write them, their calls and their results as plain text."""
    plain: list[dict[str, Any]] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = trusted("<tool_response>\n") + message["content"] + trusted("\n</tool_response>")
            earlier = [plain.pop()["content"]] if previous.get("role") == "tool" else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        elif calls := message.get("tool_calls"):
            opening, closing = trusted(TAGGED.opening), trusted(TAGGED.closing)
            written = [opening + json.dumps(call["function"], ensure_ascii=False) + closing for call in calls]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, [message["content"], *written]))})
        else:
            plain.append(message)
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = INSTRUCTIONS.format(tools=listed, example=trusted(EXAMPLE))
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, text])})
    return plain


def tool_grammar(body: ChatBody, functions: list[Function], format: CallFormat, answer: Rule | None) -> str:
    """Lark for a reply with calls, or, if the choice is the model's, with an `answer` or free text instead."""
    rules = []
    for number, function in enumerate(functions):
        schema = {"type": "object", **function.parameters} if function.parameters else NO_ARGUMENTS
        if schema["type"] != "object":
            raise OptionError(f"The parameters of {function.name} must be of type object.", field="tools")
        rules.append(f"arguments_{number}: {json_rule(schema, 'tools', lenient=not function.strict)}")

    def call(before: str, skipped: int = 0) -> str:
        heads = (f'{before}{{"name": "{function.name}", "{format.key}": '[skipped:] for function in functions)
        return "(" + " | ".join(f"{literal(head)} arguments_{number}" for number, head in enumerate(heads)) + ') "}"'

    many = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
    more = f"({call(format.separator)}){{0,{MAX_CALLS - 1}}}" if many and format.separator else ""
    rules.append(f"calls: {call(format.opening, len(format.trigger))} {more} {literal(format.closing)}")
    if body.tool_choice != "auto":
        rules.append(f"start: {literal(format.trigger)} calls")
    elif answer:
        rules += [f"start: {literal(format.trigger)} calls | answer", f"answer: {answer.lark}"]
    else:
        rules += ["start: TEXT | lead calls", f"lead[lazy]: TEXT {literal(format.trigger)}", r"TEXT: /(?s:.*)/"]
    return "\n".join(rules)
