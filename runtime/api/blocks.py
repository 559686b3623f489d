"""Group a reply's events into blocks of thought, of text and of one call, as the Responses and Messages APIs do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from precast.runtime.chat.events import ArgumentsDelta, CallEnd, CallStart, ReasoningDelta, ReplyEvent
from precast.runtime.reply import Reply
from precast.runtime.results import FinishReason, Piece, TokenLogprob
from precast.runtime.text.tokenizer import Tokenizer

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A thought, a text, or a call whose text is its arguments. It stays `incomplete` if the reply is cut in it."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    deltas: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.deltas)


class Change(NamedTuple):
    """A block starts, grows by `text`, or stops. One block stops before the next starts."""

    kind: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""
    logprobs: Sequence[TokenLogprob] = ()


class BlockReader:
    """The blocks of one reply so far, and its counts of tokens."""

    def __init__(self, reply: Reply, tokenizer: Tokenizer) -> None:
        self.blocks: list[Block] = []
        self.finish_reason: FinishReason | None = None
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self._reply = reply
        self._tokenizer = tokenizer
        self._unplaced: list[TokenLogprob] = []  # of tokens whose text is still held back

    def push(self, piece: Piece) -> Iterator[Change]:
        """Yield what the next piece changes. Each change is yielded before the next one is made."""
        self.num_tokens += len(piece.token_ids)
        self._unplaced += piece.logprobs or ()
        events = self._reply.events(piece)
        for event in events:
            yield from self._apply(event)
        if events:
            self._unplaced = []
        self.finish_reason = self._reply.finish_reason(piece)
        if self.finish_reason == "stop" and all(block.kind == "reasoning" for block in self.blocks):
            yield from self._start("text")  # clients take the answer from a block, even if it is empty
        elif self.finish_reason and self.num_tokens and not self.blocks:
            yield from self._start("text")  # with no turn between two of the user's, many templates refuse the history
        if self.finish_reason:
            is_cut = self.finish_reason == "length" or self.blocks[-1].kind == "call"  # a whole call has stopped by now
            yield from self._stop(complete=not is_cut)

    def read_all(self, pieces: Sequence[Piece]) -> None:
        """Take a whole reply, for a client that wants no events."""
        for piece in pieces:
            for _ in self.push(piece):
                pass

    def _apply(self, event: ReplyEvent) -> Iterator[Change]:
        if isinstance(event, CallStart):
            yield from self._start("call", event.id, event.name)
        elif isinstance(event, CallEnd):
            yield from self._stop(complete=True)
        elif isinstance(event, ArgumentsDelta):
            yield from self._extend("call", event.text)
        elif isinstance(event, ReasoningDelta):
            self.num_reasoning_tokens = self.num_tokens
            yield from self._extend("reasoning", event.text)
        else:
            yield from self._extend("text", event.text)

    def _start(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        yield from self._stop(complete=True)
        self.blocks.append(Block(kind, len(self.blocks), call_id, name))
        yield Change("start", self.blocks[-1])

    def _extend(self, kind: Kind, text: str) -> Iterator[Change]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._start(kind)
            self._drop_markup_before(text)
        block = self.blocks[-1]
        logprobs = self._unplaced if kind == "text" else []
        block.deltas.append(text)
        block.logprobs += logprobs
        yield Change("delta", block, text, logprobs)

    def _stop(self, *, complete: bool) -> Iterator[Change]:
        if self.blocks and self.blocks[-1].status == "in_progress":
            self.blocks[-1].status = "completed" if complete else "incomplete"
            yield Change("stop", self.blocks[-1])

    def _drop_markup_before(self, text: str) -> None:
        """Forget the tokens that came before a block's first text, such as those that closed the thought."""
        spellings = [self._tokenizer.token_bytes(entry.token_id) for entry in self._unplaced]
        offset = b"".join(spellings).rfind(text.encode())
        dropped = 0
        while dropped < len(spellings) and len(spellings[dropped]) <= offset:
            offset -= len(spellings[dropped])
            dropped += 1
        del self._unplaced[:dropped]
