"""Stream tiles from global memory through shared memory, so that later ones arrive while one is multiplied.

Shared memory has a slot for each stage of the pipeline, which asynchronous copies fill. With one stage, which is all
that a vendor with no such copies has, the next tile waits in registers instead. Everything moves in chunks of 16 bytes,
the widest access of a thread, and places are counted in chunks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from precast.targets.codegen.tir import Buffer, Expr, Variable, allocate, cast, index, let, load, splat, store, when
from precast.targets.gpu.device import AsyncCopies, Thread, unrolled
from precast.targets.layout.tiling import ceil_div, largest_divisor

CHUNK = 16  # bytes
CHUNK_WORDS = CHUNK // 4
LINE_CHUNKS = 8  # neighbouring threads copy at least a cache line of a row, if it has one


def view(buffer: Buffer, dtype: str, shape: Sequence[Expr] | None = None, first_chunk: int = 0) -> Buffer:
    """Return a buffer's memory from `first_chunk` on, as another type. With no `shape`, it is all of it, flat."""
    bits = tvm.DataType(dtype).bits
    shape = shape or [math.prod(buffer.shape) * tvm.DataType(str(buffer.dtype)).bits // bits]
    offset = index(first_chunk * CHUNK * 8 // bits)
    return T.decl_buffer(list(map(index, shape)), dtype, data=buffer.data, elem_offset=offset, scope=buffer.scope())


def load_words(array: Buffer, first: Expr, words: Buffer, position: Expr, count: int) -> None:
    """Fill a local array from `first` on with `count` int32 of `words`. `position` is counted in such runs."""
    lanes = min(count, CHUNK_WORDS)
    for i in range(0, count, lanes):
        store(array, first + i, value=load(words, position * count + i, lanes=lanes))


class Filler(Protocol):
    """Something that fills its part of the only slot."""

    def fetch(self, step: Expr) -> None:
        """Load a step's tile into registers."""

    def deposit(self, step: Expr) -> None:
        """Store what `fetch` loaded."""


class Copy:
    """The `Filler` that copies `rows` rows of `chunks` chunks.

    A chunk comes from `locate(origin(row), step)(chunk)` in `source` and goes to `place(slot, row, chunk)` in `shared`.
    `origin` is computed once, here.
    """

    def __init__(
        self,
        thread: Thread,
        shared: Buffer,
        source: Buffer,
        rows: int,
        chunks: int,
        *,
        origin: Callable[[Expr], Expr],
        locate: Callable[[Expr, Expr], Callable[[Expr], Expr]],
        place: Callable[[Expr, Expr, Expr], Expr],
    ) -> None:
        self._thread = thread
        self._shared = shared
        self._source = view(source, "int32")
        self._rows = rows
        self._chunks = chunks
        self._locate = locate
        self._place = place
        self._across = largest_divisor(thread.count, min(chunks, max(thread.count // rows, LINE_CHUNKS)))
        self._row_turns = ceil_div(rows, thread.count // self._across)
        self._chunk_turns = ceil_div(chunks, self._across)
        self._origins = allocate((self._row_turns,), "int64")
        self._held = allocate((self._row_turns * self._chunk_turns * CHUNK_WORDS,), "int32")
        with unrolled(self._row_turns) as turn:
            first = index(origin(tirx.min(self._row(turn), index(rows - 1))))
            store(self._origins, turn, value=thread.vendor.pin(first))

    def start(self, step: Expr, slot: Expr, copies: AsyncCopies) -> None:
        """Start to copy a step's tile in the background."""
        with unrolled(self._row_turns) as turn:
            locate = self._locate(load(self._origins, turn), step)
            with self._each_chunk(turn) as (row, chunk, _):
                destination = load(self._shared, self._place(slot, row, chunk) * CHUNK_WORDS)
                source = load(self._source, locate(chunk) * CHUNK_WORDS)
                copies.start(tirx.address_of(destination), tirx.address_of(source))

    def fetch(self, step: Expr) -> None:
        with unrolled(self._row_turns) as turn:
            locate = self._locate(load(self._origins, turn), step)
            with self._each_chunk(turn) as (_, chunk, held):
                load_words(self._held, held, self._source, locate(chunk), CHUNK_WORDS)

    def deposit(self, step: Expr) -> None:
        with unrolled(self._row_turns) as turn, self._each_chunk(turn) as (row, chunk, held):
            words = load(self._held, held, lanes=CHUNK_WORDS)
            store(self._shared, self._place(index(0), row, chunk) * CHUNK_WORDS, value=words)

    def _row(self, turn: Expr) -> Expr:
        return turn * (self._thread.count // self._across) + self._thread.number // self._across

    @contextmanager
    def _each_chunk(self, row_turn: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over a thread's chunks of one row, yielding the row, the chunk, and its place in registers."""
        with unrolled(self._chunk_turns) as turn:
            row = self._row(row_turn)
            chunk = turn * self._across + self._thread.number % self._across
            with when(tirx.all(row < self._rows, chunk < self._chunks)):
                yield row, chunk, (row_turn * self._chunk_turns + turn) * CHUNK_WORDS


@contextmanager
def pipeline(thread: Thread, fillers: Sequence[Filler], steps: Expr, stages: int) -> Iterator[tuple[Expr, Expr]]:
    """Loop over `steps` steps, yielding each one's number and the slot that holds its tiles. The whole block must.

    It passes a barrier before it writes to a slot. With several stages, each filler must be a `Copy`.
    """
    vendor = thread.vendor
    steps = let(cast("int32", steps))
    if stages == 1:
        with T.serial(steps + 1) as turn:
            with when(turn > 0):
                vendor.barrier()
                for filler in fillers:
                    filler.deposit(index(turn - 1))
                vendor.barrier()
            with when(turn < steps):
                for filler in fillers:
                    filler.fetch(index(turn))
            with when(turn > 0):
                yield index(turn - 1), index(0)
        return
    assert vendor.copies
    ahead = stages - 1
    next_slot = Variable(splat(0, 1, "int32"))
    with T.serial(steps + ahead) as turn:
        filling = let(next_slot.get())
        next_slot.set(tirx.Select(filling == ahead, splat(0, 1, "int32"), filling + 1))
        vendor.copies.wait(ahead - 1)
        vendor.barrier()  # all of one slot has arrived, and all have done with the slot before it
        with when(turn < steps):
            for filler in fillers:
                assert isinstance(filler, Copy)
                filler.start(index(turn), index(filling), vendor.copies)
        vendor.copies.commit()
        with when(turn >= ahead):
            yield index(turn - ahead), index(let(next_slot.get()))
