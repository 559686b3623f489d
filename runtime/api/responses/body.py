"""The body of `/v1/responses`."""

from typing import Literal

import msgspec

from precast.runtime.api.body import Json, Strict
from precast.runtime.api.parts import refuse_indirect_tool
from precast.runtime.api.sampling_body import Alternatives, Count, Effort, SamplingBody, Verbosity
from precast.runtime.chat.conversation import AnswerFormat, Conversation, Message
from precast.runtime.chat.messages import read_tool_choice, read_tools
from precast.runtime.errors import OptionError

Summary = Literal["auto", "concise", "detailed"]


class ReasoningOptions(Strict, omit_defaults=True):
    """Asking for a summary gets the whole thought as the summary, since some clients show nothing else."""

    effort: Effort | None = None
    summary: Summary | None = None
    generate_summary: Summary | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class TextFormat(Strict, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(Strict, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ResponsesBody(SamplingBody, kw_only=True):
    """Text or a list of items, for the assistant to respond to."""

    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    include: list[str] = []
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = {}
    chat_template_kwargs: Json = {}

    @property
    def holds_reply(self) -> bool:
        """A stream's last events repeat all that came before."""
        return True

    @property
    def logprobs(self) -> int | None:
        """How many alternatives each token has, or None if no log-probabilities are wanted."""
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def conversation(self, history: tuple[Message, ...]) -> Conversation:
        """Return all that the prompt is made from, given the messages of earlier responses and of `input`."""
        if not (history or self.instructions):
            raise OptionError("input is empty. Give text, or a list of items.", field="input")
        tools = read_tools(self.tools)
        for i, tool in enumerate(self.tools):
            refuse_indirect_tool(tool, f"tools[{i}]")
        verbosity = {"verbosity": self.text.verbosity} if self.text.verbosity else {}
        return Conversation(
            (Message("system", self.instructions), *history) if self.instructions else history,
            tools,
            read_tool_choice(self.tool_choice, parallel=self.parallel_tool_calls),
            verbosity | self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )

    def answer_format(self) -> AnswerFormat | None:
        """Return what `text.format` holds the answer to."""
        wanted = self.text.format or TextFormat("text")
        if (wanted.type == "json_schema") != (wanted.schema is not None):
            raise OptionError("text.format takes a schema exactly when its type is json_schema.", field="text.format")
        if wanted.type == "text":
            return None
        schema = {"type": "object"} if wanted.schema is None else wanted.schema
        return AnswerFormat("text.format", schema, strict=wanted.strict is not False)
