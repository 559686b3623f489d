"""Render a model's chat template as transformers does, in a sandbox: a template is untrusted."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from precast.runtime.errors import ModelError, OptionError


class ChatTemplate:
    """A template, or a list of named ones, with the special tokens that it may mention."""

    def __init__(self, source: str | bytes | list[dict[str, str]], special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_format_now)
        try:
            if isinstance(source, bytes):
                source = source.decode("utf-8-sig")
            sources = {"default": source} if isinstance(source, str) else {t["name"]: t["template"] for t in source}
            self._plain = environment.from_string(sources["default"])
            self.source = sources.get("tool_use", sources["default"])
            self._with_tools = environment.from_string(self.source) if "tool_use" in sources else self._plain
        except (jinja2.TemplateError, KeyError, TypeError, UnicodeDecodeError) as error:
            raise ModelError(f"The chat template cannot be read ({error!r}). Fix it or download it again.") from error

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """The conversation as text, by default ending where the assistant's turn begins."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise OptionError("messages must be a list with at least one message.", field="messages")
        template = self._with_tools if variables.get("tools") else self._plain
        flat = [flatten_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
        try:
            return template.render({"add_generation_prompt": True, "tools": None, **variables, "messages": flat})
        except Exception as error:  # a template can raise whatever Python can
            raise OptionError(f"The model's chat template refused the messages: {error}", field="messages") from error


def flatten_message(message: object, field: str) -> dict[str, Any]:
    """A message whose content is one string. Text parts are joined with line breaks."""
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

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)
