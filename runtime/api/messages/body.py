"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from precast.runtime.api.body import Json, Strict
from precast.runtime.api.messages.history import read_history
from precast.runtime.api.parts import read_part, refuse_indirect_tool
from precast.runtime.api.sampling_body import Effort, SamplingBody, Stops
from precast.runtime.chat.conversation import AnswerFormat, Conversation, Tool, ToolChoice
from precast.runtime.chat.messages import unsupported_tool
from precast.runtime.errors import OptionError


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Strict):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ToolUse(Strict):
    """Whether the model may use a tool, must use any, must use the named one, or may use none."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def choice(self) -> ToolChoice:
        """Return the same choice in the conversation's terms."""
        if (self.type == "tool") != (self.name is not None):
            raise OptionError("tool_choice takes a name exactly when its type is tool.", field="tool_choice")
        if self.type == "tool":
            return ToolChoice("required", (self.name or "",), parallel=False)
        mode: Literal["auto", "required", "none"] = "required" if self.type == "any" else self.type
        return ToolChoice(mode, parallel=not self.disable_parallel_tool_use)


class Metadata(Struct):
    user_id: Any = None


class _Tool(Struct):
    name: str
    input_schema: Json
    description: str = ""
    input_examples: list[Json] = []
    strict: bool = False


class CountTokensBody(SamplingBody, kw_only=True):
    """Any request that `/v1/messages` takes, to have its prompt's tokens counted."""

    messages: Annotated[list[Json], Meta(min_length=1)]
    system: str | list[Json] = ""
    max_tokens: Annotated[int, Meta(ge=0)] = 0
    stop_sequences: Stops = []
    tools: list[Json] = []
    tool_choice: ToolUse = msgspec.field(default_factory=ToolUse)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the name that `output_config.format` had in its beta
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    chat_template_kwargs: Json = {}

    @property
    def owners(self) -> tuple[object, ...]:
        """`metadata.user_id` is this API's name for `user`."""
        return self.cache_salt, self.user, self.safety_identifier, self.metadata.user_id

    def conversation(self) -> Conversation:
        """Return all that the prompt is made from. A final message from the assistant is continued."""
        messages = read_history(self.system, self.messages)
        effort, budget = self._thinking()
        return Conversation(
            messages,
            tuple(_read_tool(tool, f"tools[{i}]") for i, tool in enumerate(self.tools)),
            self.tool_choice.choice(),
            self.chat_template_kwargs,
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].calls,
            reasoning_effort=effort,
            thinking_budget=budget,
        )

    def answer_format(self) -> AnswerFormat | None:
        """Return what `output_config.format` holds the answer to."""
        if self.output_format and self.output_config.format:
            raise OptionError("Give output_config.format or output_format, not both.", field="output_format")
        wanted = self.output_config.format or self.output_format
        return AnswerFormat("output_config.format", wanted.schema) if wanted else None

    def _thinking(self) -> tuple[str | None, int | None]:
        """Return the effort and the budget. A client that asks for neither expects its first block to be text."""
        effort = self.output_config.effort
        if self.thinking is None:
            return effort or "none", None
        if self.thinking.type == "disabled":
            return "none", None
        if self.thinking.type == "enabled" and self.thinking.budget_tokens is None:
            raise OptionError("thinking needs budget_tokens, or else the type adaptive.", field="thinking")
        budget = self.thinking.budget_tokens
        return effort or ("high" if budget is None else None), budget


class MessagesBody(CountTokensBody, kw_only=True):
    """A conversation, for the assistant to reply to."""

    max_tokens: Annotated[int, Meta(ge=0)]


def _read_tool(given: Json, field: str) -> Tool:
    if given.get("type") not in (None, "custom"):
        raise unsupported_tool(given["type"], field)
    refuse_indirect_tool(given, field)
    tool = read_part(given, _Tool, field)
    examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples]
    return Tool(tool.name, "\n".join(filter(None, [tool.description, *examples])), tool.input_schema, tool.strict)
