"""Render a model's chat template as transformers does, in a sandbox: a template is untrusted."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from precast.runtime.errors import ModelError, OptionError
from precast.runtime.text.sandbox import Sandbox, TemplateLimitError

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    """A model's templates, for conversations with and without tools, and the special tokens that they may mention."""

    def __init__(
        self,
        configured: str | list[dict[str, str]] | None,
        files: Mapping[str, bytes],
        special_tokens: Mapping[str, str],
    ) -> None:
        """`configured` is the tokenizer config's template, or list of named ones. `files`, by name, win over it."""
        self._sandbox = Sandbox(
            {"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        self._sandbox.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_format_now)
        try:
            sources = {name: content.decode("utf-8-sig") for name, content in files.items()}
            if "default" not in sources:
                named = [{"name": "default", "template": configured}] if isinstance(configured, str) else configured
                sources = {entry["name"]: entry["template"] for entry in named or ()} | sources
            self.source = sources.get("tool_use", sources["default"])
            trees = {text: self._sandbox.parse_limited(text) for text in (sources["default"], self.source)}
            self.literals = {literal for tree in trees.values() for literal in _literals(tree)}
            templates = {text: self._sandbox.load(tree) for text, tree in trees.items()}
        except (jinja2.TemplateError, KeyError, TypeError, ValueError, SyntaxError, RecursionError) as error:
            raise ModelError(f"The chat template cannot be read ({error!r}). Fix it or download it again.") from error
        self._plain = templates[sources["default"]]
        self._with_tools = templates[self.source]

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """Return the conversation as text, by default ending where the assistant's turn begins.

        The text does not say who wrote a control token, so a prompt must come from `Tokenizer.encode_chat`.
        """
        template = self._plain if variables.get("tools") is None else self._with_tools
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        flat = [_with_reasoning(message) for message in flatten_messages(messages)]
        try:
            return self._sandbox.render(template, {**defaults, **variables, "messages": flat})
        except TemplateLimitError:
            raise
        except Exception as error:  # a template can raise whatever Python can
            cause = str(error)[:1000]
            raise OptionError(f"The model's chat template refused the messages: {cause}", field="messages") from error

    def check_limits(self) -> None:
        """Raise `ModelError` if even a short conversation takes the template over a limit."""
        turns = [{"role": role, "content": "Hello"} for role in ("system", "user", "assistant", "user")]
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": "greet", "description": "Greet.", "parameters": parameters}}
        for messages, tools in ((turns[1:2], None), (turns, None), (turns[1:], [tool])):
            try:
                self.render(messages, tools=tools)
            except TemplateLimitError as error:
                cause = f"The chat template goes over its limit of {error.limit} on a short conversation"
                raise ModelError(f"{cause}. Fix it or download it again.") from None
            except OptionError:
                continue  # a template may refuse a role, or tools


def _literals(tree: nodes.Template) -> list[str]:
    constants = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return constants + [node.data for node in tree.find_all(nodes.TemplateData)]


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Give a message's reasoning under each name that templates read it by, as transformers does."""
    reasoning = next((message[key] for key in REASONING_FIELDS if message.get(key) is not None), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def flatten_messages(messages: object) -> list[dict[str, Any]]:
    """Check a conversation, and make each message's content one string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise OptionError("messages must be a list with at least one message.", field="messages")
    return [flatten_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def flatten_message(message: object, field: str) -> dict[str, Any]:
    """Return a message with its content as one string. Text parts are joined with line breaks."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise OptionError(f"{field} must have a role and a content.", field=field)
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise OptionError(f"{field}.content must be a string or a list of text parts.", field=f"{field}.content")
    return {**message, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training. Here it only passes its body through."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Stand in for Jinja's own filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.datetime.now().strftime(format[:1000])  # a field can be padded to hundreds of times its length
