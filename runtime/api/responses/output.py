"""Write a reply's blocks as output items, and their changes as the events of a stream."""

import re
from collections.abc import Iterator, Sequence

from precast.runtime.api.blocks import Block, Change
from precast.runtime.api.body import Json
from precast.runtime.api.chat_completions import describe_logprob
from precast.runtime.api.parts import pack_thought
from precast.runtime.api.responses.body import ResponsesBody
from precast.runtime.results import TokenLogprob
from precast.runtime.text.tokenizer import Tokenizer

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


def locate_item(item_id: str) -> tuple[str, int] | None:
    """Return the response and the position that an item's id names, or None if the id is not one of ours."""
    found = re.fullmatch(r"[a-z]+_([0-9a-f]+)_([0-9]{1,4})", item_id)
    return (f"resp_{found[1]}", int(found[2])) if found else None


class OutputWriter:
    """Writes for one response. Events come without their sequence numbers."""

    def __init__(self, request_id: str, body: ResponsesBody, tokenizer: Tokenizer) -> None:
        self._request_id = request_id
        self._tokenizer = tokenizer
        self._summarizes = bool(body.reasoning.summary or body.reasoning.generate_summary)
        self._packs = "reasoning.encrypted_content" in body.include

    def item(self, block: Block) -> Json:
        """Return a block as it stands."""
        item = {"id": self._id(block), "status": block.status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        parts = [] if block.status == "in_progress" and not block.deltas else [self._part(block)]
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": parts}
        thought = {"summary": parts} if self._summarizes else {"summary": [], "content": parts}
        packed = {"encrypted_content": pack_thought(block.text)} if self._packs and parts else {}
        return {"type": "reasoning", **item, **thought, **packed}

    def events(self, change: Change) -> Iterator[Json]:
        """Yield the events for one change."""
        block = change.block
        if change.kind == "start":
            yield {"type": "response.output_item.added", "output_index": block.index, "item": self.item(block)}
        place = {"item_id": self._id(block), "output_index": block.index}
        for name, fields in self._call_events(change) if block.kind == "call" else self._part_events(change):
            yield {"type": f"response.{name}", **place, **fields}
        if change.kind == "stop":
            yield {"type": "response.output_item.done", "output_index": block.index, "item": self.item(block)}

    def _call_events(self, change: Change) -> Iterator[tuple[str, Json]]:
        if change.kind == "delta":
            yield "function_call_arguments.delta", {"delta": change.text}
        elif change.kind == "stop":
            yield "function_call_arguments.done", {"arguments": change.block.text}

    def _part_events(self, change: Change) -> Iterator[tuple[str, Json]]:
        block = change.block
        if block.kind == "text":
            part_name, text_name, place = "content_part", "output_text", {"content_index": 0}
        elif self._summarizes:
            part_name, text_name, place = "reasoning_summary_part", "reasoning_summary_text", {"summary_index": 0}
        else:
            part_name, text_name, place = "content_part", "reasoning_text", {"content_index": 0}

        def logprobs(entries: Sequence[TokenLogprob]) -> Json:
            return {"logprobs": self._logprobs(entries)} if block.kind == "text" else {}

        if change.kind == "start":
            yield f"{part_name}.added", {**place, "part": self._part(block)}
        elif change.kind == "delta":
            yield f"{text_name}.delta", {**place, "delta": change.text, **logprobs(change.logprobs)}
        else:
            yield f"{text_name}.done", {**place, "text": block.text, **logprobs(block.logprobs)}
            yield f"{part_name}.done", {**place, "part": self._part(block)}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "summary_text" if self._summarizes else "reasoning_text", "text": block.text}
        logprobs = self._logprobs(block.logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> list[Json]:
        return [describe_logprob(self._tokenizer, entry) for entry in entries]

    def _id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._request_id}_{block.index}"
