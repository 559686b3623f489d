"""Turn a conversation into all that its reply needs: a prompt, a constraint and a parser."""

import functools
import secrets
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from precast.runtime.chat import fallback
from precast.runtime.chat.conversation import AnswerFormat, Conversation, Message, Tool
from precast.runtime.chat.effort import apply_effort
from precast.runtime.chat.format import ReplyFormat, Stage
from precast.runtime.chat.history import write_history
from precast.runtime.chat.learn import learn_format
from precast.runtime.chat.parser import ReplyParser
from precast.runtime.errors import OptionError
from precast.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from precast.runtime.text.grammar import Constraint, GrammarCompiler

_PROMPT_END = 64  # tokens, which is enough to spell an empty thought


@dataclass(frozen=True)
class PreparedChat:
    """A request that is ready to run. Each of its `n` replies takes a copy of the constraint, and a parser."""

    prompt: list[int]
    format: ReplyFormat
    tools: tuple[Tool, ...]
    stage: Stage
    prefill: str  # the part of the reply that the prompt already holds
    continues: bool  # the final message, so that its first token is not the start of a text
    formatted: bool
    constraint: "Constraint | None"

    def new_parser(self) -> ReplyParser:
        """Return the parser for one reply."""
        return ReplyParser(self.format, self.tools, self.stage, formatted=self.formatted, prefill=self.prefill)


class ChatModel:
    """A tokenizer with the reply format of its chat template. It is safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        ends = [tokenizer.token_label(token) for token in tokenizer.end_tokens]
        self.format = learn_format(tokenizer.chat_template, ends=ends, added=tokenizer.added_tokens)
        self._fallback = fallback.without_tools(self.format)
        markup = self.format.fixed_text + self._fallback.fixed_text
        markers = {token for text, token in tokenizer.added_tokens.items() if text in markup}
        self.shown_tokens = frozenset(filter(tokenizer.is_silent, markers - tokenizer.end_tokens))
        """The control tokens whose spelling the parser has to be given."""

    @functools.cached_property
    def grammars(self) -> "GrammarCompiler":
        """The vocabulary's index, made on first use because a plain chat needs none."""
        from precast.runtime.text.grammar import GrammarCompiler

        return GrammarCompiler(self._tokenizer, self._vocab_size, self.shown_tokens)

    def encode(self, conversation: Conversation) -> list[int]:
        """Return the prompt alone, which compiles no grammar."""
        return self._encode(self._with_effort(conversation))[0]

    def prepare(self, conversation: Conversation, answer: AnswerFormat | None = None) -> PreparedChat:
        """Render a conversation, and compile the grammar of its reply."""
        conversation = self._with_effort(conversation)
        thinking_budget = conversation.thinking_budget
        prompt, format = self._encode(conversation)
        stage, prefill = self._starting_point(conversation, prompt, format)
        tools = conversation.callable
        constraint = None
        if not (stage == "thinking" or (stage == "start" and format.reasoning.known)):
            thinking_budget = None
        if tools or answer or thinking_budget is not None:
            from precast.runtime.chat.grammar import reply_grammar

            lark = reply_grammar(format, conversation.tools, conversation.choice, stage, answer)
            field = answer.field if answer else "tools" if tools else "thinking_budget"
            field = f"tools or {field}" if tools and answer else field
            constraint = self.grammars.compile(lark, field)
            if prefill and not constraint.accept_text(prefill):
                cause = f"The final message is not the start of a reply that fits {field}"
                raise OptionError(f"{cause}. Shorten it, or start a new turn.", field="continue_final_message")
            if thinking_budget is not None and format.reasoning.close not in prefill:
                opening = "" if stage == "thinking" or prefill else format.reasoning.open
                constraint.limit_thinking(thinking_budget, opening, format.reasoning.close)
        formatted = answer is not None and conversation.choice.mode != "required"
        continues = conversation.continue_final_message and bool(conversation.messages[-1].text or prefill)
        return PreparedChat(prompt, format, tools, stage, prefill, continues, formatted, constraint)

    def _with_effort(self, conversation: Conversation) -> Conversation:
        source = self._tokenizer.chat_template.source
        variables, budget = apply_effort(conversation.reasoning_effort, conversation.thinking_budget, source)
        return replace(conversation, variables={**variables, **conversation.variables}, thinking_budget=budget)

    def _encode(self, conversation: Conversation) -> tuple[list[int], ReplyFormat]:
        """Return the prompt and its format. Many templates fail on a schema or a turn that their authors never met."""
        try:
            return self._encode_as(conversation, self.format), self.format
        except OptionError as refusal:
            has_tools = conversation.tools or any(x.calls or x.role == "tool" for x in conversation.messages)
            if type(refusal) is not OptionError or not has_tools or self.format.origin == "fallback":
                raise
            try:
                return self._encode_as(conversation, self._fallback), self._fallback
            except OptionError:
                raise refusal from None

    def _encode_as(self, conversation: Conversation, format: ReplyFormat) -> list[int]:
        cut = ""
        if conversation.continue_final_message:
            *earlier, final = conversation.messages
            if final.text or final.reasoning:
                cut = secrets.token_hex(16)
                final = replace(final, text=final.text + cut) if final.text else _thinking(final, format, cut)
                earlier.append(final)
            conversation = replace(conversation, messages=tuple(earlier), continue_final_message=False)
        messages, variables = write_history(conversation, format)
        if cut:
            variables["add_generation_prompt"] = False
        return self._tokenizer.encode_chat(messages, cut, **variables)

    def _starting_point(self, conversation: Conversation, prompt: list[int], format: ReplyFormat) -> tuple[Stage, str]:
        """Return the stage at which the reply starts, and what of it has been written from there."""
        final = conversation.messages[-1]
        if not (conversation.continue_final_message and (final.text or final.reasoning)):
            return format.stage(self._tokenizer.decode(prompt[-_PROMPT_END:])), ""
        if not final.text:
            return "thinking", final.reasoning
        if final.text.lstrip().startswith(format.reasoning.open):
            return "start", final.text.lstrip()
        is_prose = not any(trigger in final.text for trigger in format.triggers.values())
        if conversation.choice.mode == "required" and is_prose and not final.text.lstrip().startswith(("{", "[")):
            return "text", ""  # the calls follow it
        return "text" if format.text_open else "answer", final.text


def _thinking(message: Message, format: ReplyFormat, cut: str) -> Message:
    """Return a message whose thought is unfinished. If the template would drop the thought, it is written as text."""
    if format.history.reasoning_key:
        return replace(message, reasoning=message.reasoning + cut)
    return Message("assistant", format.reasoning.open + message.reasoning + cut)
