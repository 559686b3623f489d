"""Prepare a message, and write it whole or as events."""

import json
import math
import sys
from collections.abc import Iterator, Sequence

from precast.runtime.api.blocks import Block, BlockReader, Change
from precast.runtime.api.body import Json
from precast.runtime.api.errors import HttpError, anthropic_error
from precast.runtime.api.job import Context, Job, StreamEvent
from precast.runtime.api.messages.body import CountTokensBody, MessagesBody
from precast.runtime.api.parts import pack_thought
from precast.runtime.reply import Reply
from precast.runtime.results import Piece


def prepare_message(context: Context, body: MessagesBody) -> Job:
    """Check a request, render its prompt and compile its grammar."""
    params = body.sampling(max_tokens=body.max_tokens, stop=body.stop_sequences)
    # The API requires max_tokens, so clients that have no limit in mind send tens of thousands.
    (reply,) = context.chat(body, body.conversation(), params, body.answer_format(), fit_to_cache=True)
    return MessageJob(context, body, reply)


def count_tokens(context: Context, body: CountTokensBody) -> Json:
    """Return the length of the prompt that the model would be given."""
    return {"input_tokens": len(context.core.chat.encode(body.conversation().with_default_system(context.system)))}


class MessageJob:
    """A `Job` with one reply."""

    echoed_logprobs = 0

    def __init__(self, context: Context, body: MessagesBody, reply: Reply) -> None:
        self.generations = [reply.generation]
        self.stream = body.stream
        self._max_tokens = body.max_tokens
        self._omits_thought = body.thinking is not None and body.thinking.display == "omitted"
        self._reader = BlockReader(reply, context.core.tokenizer)
        self._started = False
        self._head = {
            "id": f"msg_{context.id}",
            "type": "message",
            "role": "assistant",
            "model": context.model,
        }

    def whole(self, pieces: Sequence[Sequence[Piece]]) -> Json:
        self._reader.read_all(pieces[0])
        return self._message()

    def on_piece(self, number: int, piece: Piece) -> list[StreamEvent]:
        events: list[Json] = [] if self._started else [{"type": "message_start", "message": self._message()}]
        self._started = True  # only with the first piece is it known how much of the prompt was cached
        for change in self._reader.push(piece):
            events += [{**event, "index": change.block.index} for event in self._events(change)]
        return _named(events)

    def on_end(self, error: Exception | None) -> list[StreamEvent]:
        if error:
            return _named([anthropic_error(error)])
        return _named(
            [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]
        )

    def _message(self) -> Json:
        content = [self._content(block) for block in self._reader.blocks]
        return {**self._head, "content": content, **self._stop(), "usage": self._usage()}

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            arguments = _read_input(block.text) if block.status == "completed" else {}
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        signature = "" if block.status == "in_progress" else self._signature(block)
        return {"type": "thinking", "thinking": "" if self._omits_thought else block.text, "signature": signature}

    def _signature(self, block: Block) -> str:
        """Clients keep a thought only if it has a signature. That of an omitted thought carries it to the next turn."""
        return pack_thought(block.text if self._omits_thought else "")

    def _events(self, change: Change) -> Iterator[Json]:
        block = change.block
        if change.kind == "start":
            yield {"type": "content_block_start", "content_block": self._content(block)}
        elif change.kind == "stop":
            if block.kind == "reasoning":
                yield _delta("signature_delta", signature=self._signature(block))
            yield {"type": "content_block_stop"}
        elif block.kind == "text":
            yield _delta("text_delta", text=change.text)
        elif block.kind == "call":
            yield _delta("input_json_delta", partial_json=change.text)
        elif not self._omits_thought:
            yield _delta("thinking_delta", thinking=change.text)

    def _stop(self) -> Json:
        finish_reason, matched = self._reader.finish_reason, self.generations[0].matched_stop
        if finish_reason == "stop" and matched:
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        cut = "max_tokens" if self._reader.num_tokens == self._max_tokens else "model_context_window_exceeded"
        reasons = {None: None, "stop": "end_turn", "tool_calls": "tool_use", "length": cut}
        return {"stop_reason": reasons[finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """In this API, `input_tokens` leaves out those that were read from the cache."""
        generation = self.generations[0]
        return {
            "input_tokens": generation.num_prompt_tokens - generation.num_cached_tokens,
            "cache_read_input_tokens": generation.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._reader.num_tokens,
            "output_tokens_details": {"thinking_tokens": self._reader.num_reasoning_tokens},
        }


def _read_input(arguments: str) -> Json:
    """Return a call's arguments. A number that no client could read as one stays as it was written, in a string."""

    def integer(digits: str) -> int | str:
        return int(digits) if len(digits) < sys.int_info.default_max_str_digits else digits

    def real(digits: str) -> float | str:
        return number if math.isfinite(number := float(digits)) else digits

    try:
        found: Json = json.loads(arguments, parse_int=integer, parse_float=real)
        json.dumps(found, ensure_ascii=False).encode()  # an escape may spell half of a surrogate pair
    except (ValueError, RecursionError) as error:
        cause = "The model wrote a call whose arguments cannot be sent as JSON. Try again."
        raise HttpError(502, cause, "bad_call") from error
    return found


def _delta(kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "delta": {"type": kind, **fields}}


def _named(events: Sequence[Json]) -> list[StreamEvent]:
    return [StreamEvent(event, event["type"]) for event in events]
