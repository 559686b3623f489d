"""Prepare a response, write it whole or as events, and store it."""

import dataclasses
import itertools
import secrets
import time
from collections.abc import Iterable, Sequence

import msgspec

from precast.runtime.api.blocks import BlockReader
from precast.runtime.api.body import Json
from precast.runtime.api.errors import openai_error
from precast.runtime.api.job import Context, Job, StreamEvent
from precast.runtime.api.parts import join_turns
from precast.runtime.api.responses.body import ResponsesBody
from precast.runtime.api.responses.history import HistoryReader
from precast.runtime.api.responses.output import OutputWriter
from precast.runtime.api.store import StoredResponse
from precast.runtime.chat.conversation import Message, Tool
from precast.runtime.errors import ContextLengthError
from precast.runtime.reply import Reply
from precast.runtime.results import Piece


def prepare_response(context: Context, body: ResponsesBody) -> Job:
    """Check a request, recall its history, render its prompt and compile its grammar."""
    reader = HistoryReader(context)
    earlier = reader.earlier(body.previous_response_id)
    added = reader.read(body.input)
    conversation = body.conversation(join_turns([*earlier, *added], ["assistant"]))
    params = body.sampling(max_tokens=body.max_output_tokens, logprobs=body.logprobs)
    try:
        (reply,) = context.chat(body, conversation, params, body.answer_format(), field="input")
    except ContextLengthError as error:
        if body.truncation == "auto":  # until now it could not have changed the answer
            raise ContextLengthError(f"{error} Automatic truncation is not supported.", field="truncation") from None
        raise
    return ResponseJob(context, body, reply, conversation.tools, added)


class ResponseJob:
    """A `Job` with one reply. `added` are the messages of its input, which are stored with its output."""

    def __init__(
        self, context: Context, body: ResponsesBody, reply: Reply, tools: Sequence[Tool], added: list[Message]
    ) -> None:
        self.generations = [reply.generation]
        self.stream = body.stream
        each = 1 + body.logprobs if body.stream and body.logprobs is not None else 0
        self.echoed_logprobs = each * reply.generation.num_tokens_left  # the last events repeat them
        # The id fetches a stored response, so it must not be the request's, which is logged.
        context = dataclasses.replace(context, id=secrets.token_hex(12))
        self._context = context
        self._store = context.store if body.store else None
        self._added = added
        self._reader = BlockReader(reply, context.core.tokenizer)
        self._writer = OutputWriter(context.id, body, context.core.tokenizer)
        self._sequence_numbers = itertools.count()
        self._started = False
        self._head = _describe_request(context, body, tools) | {"store": self._store is not None}

    def whole(self, pieces: Sequence[Sequence[Piece]]) -> Json:
        self._reader.read_all(pieces[0])
        return self._finish()

    def on_piece(self, number: int, piece: Piece) -> list[StreamEvent]:
        return self._send(event for change in self._reader.push(piece) for event in self._writer.events(change))

    def on_end(self, error: Exception | None) -> list[StreamEvent]:
        if not error:
            response = self._finish()
            return self._send([{"type": f"response.{response['status']}", "response": response}])
        cause = openai_error(error)["error"]
        failed = self._response("failed", error={"code": "server_error", "message": cause["message"]})
        # The event's type has the cause at its top, but the official client raises only for one under `error`.
        return self._send([{**cause, "type": "error", "error": cause}, {"type": "response.failed", "response": failed}])

    def _send(self, events: Iterable[Json]) -> list[StreamEvent]:
        if not self._started:
            self._started = True
            response = {**self._head, "status": "in_progress"}
            opening = [{"type": f"response.{name}", "response": response} for name in ("created", "in_progress")]
            events = itertools.chain(opening, events)
        return [StreamEvent({**x, "sequence_number": next(self._sequence_numbers)}, x["type"]) for x in events]

    def _finish(self) -> Json:
        """Return the finished response, once a request that continues it would find it."""
        if self._reader.finish_reason == "length":
            response = self._response("incomplete", incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response("completed", completed_at=int(time.time()))
        if self._store:
            messages = msgspec.json.encode(self._added + HistoryReader(self._context).read(response["output"]))
            stored = StoredResponse(response["previous_response_id"], messages, msgspec.json.encode(response))
            self._store.put(self._context.api_key, response["id"], stored)
        return response

    def _response(self, status: str, **details: object) -> Json:
        generation, reader = self.generations[0], self._reader
        usage = {
            "input_tokens": generation.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reader.num_tokens,
            "output_tokens_details": {"reasoning_tokens": reader.num_reasoning_tokens},
            "total_tokens": generation.num_prompt_tokens + reader.num_tokens,
        }
        output = [self._writer.item(block) for block in reader.blocks]
        return {**self._head, "status": status, "output": output, "usage": usage, **details}


_REPEATED = (
    *("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "top_logprobs"),
    *("tool_choice", "parallel_tool_calls", "reasoning", "text", "truncation", "metadata"),
)


def _describe_request(context: Context, body: ResponsesBody, tools: Sequence[Tool]) -> Json:
    """Return a response with no output yet, which repeats most of its request."""
    return {
        "id": f"resp_{context.id}",
        "object": "response",
        "created_at": context.created,
        "model": context.model,
        "service_tier": body.tier,
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "tools": [{"type": "function", **vars(tool)} for tool in tools],
        **{name: msgspec.to_builtins(getattr(body, name)) for name in _REPEATED},
    }
