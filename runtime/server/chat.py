"""`/v1/chat/completions`."""

from dataclasses import dataclass, field

from precast.runtime.core.generation import Generation
from precast.runtime.engine_core import EngineCore
from precast.runtime.errors import OptionError
from precast.runtime.results import Piece, TokenLogprob
from precast.runtime.server import tools
from precast.runtime.server.formats import requested_format
from precast.runtime.server.job import Choice, Job, Json, start_generations
from precast.runtime.server.protocol import ChatBody, parse_body
from precast.runtime.server.reply import ReplyParser, merge_deltas
from precast.runtime.text.tokenizer import Tokenizer


def prepare_chat(core: EngineCore, content: bytes, api_key: str | None) -> Job:
    """Check a request, render its prompt and compile its grammar."""
    body = parse_body(content, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise OptionError("top_logprobs needs logprobs to be true.", field="top_logprobs")
    if body.max_tokens == 0:
        raise OptionError("max_tokens must be 1 or more.", field="max_tokens")
    functions, answer = tools.offered_tools(body), requested_format(body)
    native = tools.native_format(core.tokenizer.chat_template.source)
    calls = (native or tools.TAGGED) if functions else None
    prompt = _encode(core.tokenizer, body, native=native is not None)
    thinking = core.tokenizer.opens_thought(prompt)

    constraint = core.grammars.compile(f"start: {answer.lark}", answer.field) if answer else None
    if calls:
        constraint = core.grammars.compile(tools.tool_grammar(body, functions, calls, answer), "tools")
    if constraint:
        constraint.allow_thinking(already=thinking)
    params = body.sampling(logprobs=body.top_logprobs if body.logprobs else None)
    try:
        generations, _ = start_generations(core, body, [prompt], params, api_key)
    except OptionError as error:
        raise OptionError(str(error), field="messages" if error.field == "prompt" else error.field) from None
    choices: list[Choice] = []
    for generation in generations:
        generation.constraint = constraint.copy() if constraint else None
        parser = ReplyParser(thinking=thinking, calls=calls, free_text=answer is None)
        choices.append(ChatChoice(generation, parser, core.tokenizer))
    stream = body.stream_options if body.stream else None
    return Job(choices, body.n, body.tier, stream, 0, "chatcmpl", "chat.completion", "chat.completion.chunk")


def _encode(tokenizer: Tokenizer, body: ChatBody, *, native: bool) -> list[int]:
    messages = tools.read_messages(body.messages)
    described = [] if body.tool_choice == "none" else tools.describe_tools(body.tools)
    if reserved := {"messages", "tools"} & set(body.chat_template_kwargs):
        raise OptionError(f"chat_template_kwargs cannot set {reserved.pop()}.", field="chat_template_kwargs")
    if native:
        return tokenizer.encode_chat(messages, tools=described or None, **body.chat_template_kwargs)
    return tokenizer.encode_chat(tools.spell_out(messages, described), **body.chat_template_kwargs)


@dataclass
class ChatChoice:
    """See `Choice`."""

    generation: Generation
    parser: ReplyParser
    tokenizer: Tokenizer
    _unsent: Json = field(default_factory=lambda: {"role": "assistant", "content": ""})

    def chunks(self, piece: Piece) -> list[Json]:
        deltas = self.parser.push(piece.text, last=piece.finish_reason is not None) or [{"content": ""}]
        deltas[0], self._unsent = {**self._unsent, **deltas[0]}, {}
        chunks: list[Json] = [{"delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas]
        chunks[-1] |= self._ending(piece)
        return chunks

    def whole(self, piece: Piece) -> Json:
        return {"message": merge_deltas(self.parser.push(piece.text, last=True)), **self._ending(piece)}

    def _ending(self, piece: Piece) -> Json:
        called = piece.finish_reason == "stop" and self.parser.num_calls and not self.parser.inside_call
        logprobs = None if piece.logprobs is None else {"content": [self._entry(entry) for entry in piece.logprobs]}
        return {"logprobs": logprobs, "finish_reason": "tool_calls" if called else piece.finish_reason}

    def _entry(self, entry: TokenLogprob) -> Json:
        def describe(token: int, logprob: float) -> Json:
            content = self.tokenizer.token_bytes(token)
            return {"token": self.tokenizer.token_label(token), "logprob": logprob, "bytes": list(content)}

        top = [describe(token, logprob) for token, logprob in entry.top.items()]
        return {**describe(entry.token_id, entry.logprob), "top_logprobs": top}
