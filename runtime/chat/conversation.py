"""A conversation, whichever API it came by."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from precast.runtime.errors import OptionError
from precast.runtime.params import SamplingParams, check_number, has_format
from precast.runtime.results import ToolCall

NAME_CHARACTERS = r"\w .:/@+-"


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. Unless `strict`, what cannot be enforced in its schema is skipped."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(rf"[{NAME_CHARACTERS}]{{1,128}}", self.name) or self.name != self.name.strip():
            raise OptionError(
                f"A tool cannot be named {self.name[:140]!r}. Use 1 to 128 letters, digits, _ and -.", field="tools"
            )
        if self.parameters and self.parameters.get("type") not in (None, "object", "dict"):
            raise OptionError(f"The parameters of {self.name} must be of type object.", field="tools")


@dataclass(frozen=True)
class Message:
    """One turn. Only the assistant's has `reasoning` and `calls`. A tool's `text` is the result of call `call_id`."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    name: str = ""


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model calls tools, and which. A named tool is `ToolChoice("required", (name,), parallel=False)`."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # None allows every tool
    parallel: bool = True

    def among(self, tools: Sequence[Tool]) -> tuple[Tool, ...]:
        """Return the tools that a reply may call."""
        if self.mode == "none":
            return ()
        return tuple(tool for tool in tools if self.names is None or tool.name in self.names)


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer is held to: exactly one of a schema, a regex and a list of choices. Errors name `field`."""

    field: str
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    strict: bool = True  # if not, what cannot be enforced in the schema is skipped

    @classmethod
    def of(cls, params: SamplingParams) -> "AnswerFormat | None":
        """Return the format that `params` asks for, if any."""
        if not has_format(params):
            return None
        field = "choices" if params.choices else "json_schema" if params.regex is None else "regex"
        return cls(field, params.json_schema, params.regex, params.choices)


@dataclass(frozen=True)
class Conversation:
    """All that the prompt is made from. `variables` go to the chat template, as `enable_thinking` does."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = ToolChoice()
    variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    thinking_budget: int | None = None  # after this many tokens of thought, the model is made to close it

    def __post_init__(self) -> None:
        if not self.messages:
            raise OptionError("messages must be a list with at least one message.", field="messages")
        if self.thinking_budget is not None:
            check_number("thinking_budget", self.thinking_budget, int, 0)
        final = self.messages[-1]
        if self.continue_final_message and (final.role != "assistant" or final.calls):
            cause = "continue_final_message needs a final message from the assistant, without tool calls"
            raise OptionError(f"{cause}. Add one, or leave the option out.", field="continue_final_message")
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise OptionError("Two tools have the same name. Rename one.", field="tools")
        if not names.issuperset(self.choice.names or ()) or (self.choice.mode == "required" and not self.callable):
            raise OptionError("tool_choice asks for a tool that is not in tools. Add it there.", field="tool_choice")
        if reserved := {"messages", "tools"} & set(self.variables):
            raise OptionError(f"chat_template_kwargs cannot set {reserved.pop()}.", field="chat_template_kwargs")

    @property
    def callable(self) -> tuple[Tool, ...]:
        """The tools that the next reply may call."""
        return self.choice.among(self.tools)

    def with_default_system(self, text: str | None) -> "Conversation":
        """Return the conversation with this system message, unless it starts with one of its own."""
        if text is None or self.messages[0].role == "system":
            return self
        return replace(self, messages=(Message("system", text), *self.messages))
