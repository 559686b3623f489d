"""`/v1/chat/completions`."""

from typing import Annotated, Literal

from msgspec import Meta

from precast.runtime.api.body import Json
from precast.runtime.api.choices import ChoicesJob
from precast.runtime.api.job import Context, Job
from precast.runtime.api.sampling_body import Alternatives, ChoicesBody, Verbosity
from precast.runtime.chat.conversation import Conversation
from precast.runtime.chat.events import ArgumentsDelta, CallStart, ReasoningDelta, ReplyEvent, TextDelta
from precast.runtime.chat.messages import read_conversation
from precast.runtime.errors import OptionError
from precast.runtime.reply import Reply
from precast.runtime.results import Piece, TokenLogprob, ToolCall
from precast.runtime.text.tokenizer import Tokenizer


class ChatBody(ChoicesBody, kw_only=True):
    """A conversation, for the assistant to reply to."""

    messages: Annotated[list[Json], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    thinking_token_budget: int | None = None  # vLLM's name for it
    verbosity: Verbosity | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        """Return all that the prompt is made from."""
        verbosity = {"verbosity": self.verbosity} if self.verbosity else {}
        return read_conversation(
            self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            thinking_budget=self.thinking_token_budget if self.thinking_budget is None else self.thinking_budget,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=verbosity | self.chat_template_kwargs,
        )


def prepare_chat(context: Context, body: ChatBody) -> Job:
    """Check a request, render its prompt and compile its grammar."""
    if body.top_logprobs and not body.logprobs:
        raise OptionError("top_logprobs needs logprobs to be true.", field="top_logprobs")
    if body.max_tokens == 0:
        raise OptionError("max_tokens must be 1 or more.", field="max_tokens")
    if body.add_generation_prompt == body.continue_final_message:
        raise OptionError(
            "add_generation_prompt must be the opposite of continue_final_message. Leave it out.",
            field="add_generation_prompt",
        )
    logprobs = body.top_logprobs if body.logprobs else None
    params = body.sampling(max_tokens=body.max_completion_tokens or body.max_tokens, stop=body.stop, logprobs=logprobs)
    replies = context.chat(body, body.conversation(), params, body.answer_format(), n=body.n)
    choices = [ChatChoice(reply, context.core.tokenizer) for reply in replies]
    return ChoicesJob(context, body, choices, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")


def describe_logprob(tokenizer: Tokenizer, entry: TokenLogprob) -> Json:
    """Return a token's log-probability and its alternatives, as OpenAI's chat and Responses APIs give them."""

    def describe(token: int, logprob: float) -> Json:
        return {"token": tokenizer.token_label(token), "logprob": logprob, "bytes": list(tokenizer.token_bytes(token))}

    return {**describe(entry.token_id, entry.logprob), "top_logprobs": [describe(*x) for x in entry.top.items()]}


class ChatChoice:
    """A `Choice` that is an assistant's message."""

    def __init__(self, reply: Reply, tokenizer: Tokenizer) -> None:
        self.generation = reply.generation
        self._reply = reply
        self._tokenizer = tokenizer
        self._unsent: Json = {"role": "assistant", "content": ""}

    def chunks(self, piece: Piece) -> list[Json]:
        deltas = [delta for event in self._reply.events(piece) if (delta := _delta(event))] or [{"content": ""}]
        deltas[0] = {**self._unsent, **deltas[0]}
        self._unsent = {}
        chunks: list[Json] = [{"delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas]
        chunks[-1] |= self._ending(piece)
        return chunks

    def whole(self, piece: Piece) -> Json:
        message = self._reply.complete([piece]).message
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return {"message": message, **self._ending(piece)}

    def _ending(self, piece: Piece) -> Json:
        logprobs = None
        if piece.logprobs is not None:
            logprobs = {"content": [describe_logprob(self._tokenizer, entry) for entry in piece.logprobs]}
        return {"logprobs": logprobs, "finish_reason": self._reply.finish_reason(piece)}


def _delta(event: ReplyEvent) -> Json | None:
    if isinstance(event, TextDelta):
        return {"content": event.text}
    if isinstance(event, ReasoningDelta):
        return {"reasoning_content": event.text, "reasoning": event.text}
    if isinstance(event, CallStart):
        return {"tool_calls": [{"index": event.index, **ToolCall(event.id, event.name, "").as_openai()}]}
    if isinstance(event, ArgumentsDelta):
        return {"tool_calls": [{"index": event.index, "function": {"arguments": event.text}}]}
    return None
