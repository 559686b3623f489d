"""What the GPU kernels need of a vendor, and the words for threads that they are written in.

Threads cooperate in teams of 32: a warp, a wavefront on RDNA, or half a wavefront on CDNA. So the same kernels serve
all three, and emulating one says something of the others.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.targets.codegen.tir import Buffer, Expr, cast, index, let, load, loop, splat, when

TEAM = 32


class Vendor(Protocol):
    """The few operations that have no portable spelling."""

    @property
    def max_threads(self) -> int:
        """In a block."""

    @property
    def tensor_cores(self) -> bool:
        """Whether `wmma` fragments exist."""

    def barrier(self) -> None:
        """Wait for the whole block, and see what it wrote to shared memory."""

    def exchange(self, value: Expr, distance: int) -> Expr:
        """The 32-bit `value` of the lane whose number is this one's xor `distance`. The whole team must call it."""


@dataclass(frozen=True)
class Thread:
    """A thread's place in a launch."""

    vendor: Vendor
    block: list[Expr]
    number: Expr
    count: int

    @property
    def lane(self) -> Expr:
        return self.number % TEAM

    @property
    def team(self) -> Expr:
        return self.number // TEAM

    def across_team(self, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
        """Every lane gets the reduction of all lanes' values."""
        value = let(value)
        for distance in (16, 8, 4, 2, 1):
            value = let(combine(value, let(self.vendor.exchange(value, distance))))
        return value

    @contextmanager
    def share_of(self, count: Expr) -> Iterator[Expr]:
        """Loop over this thread's part of `count` items, with neighbouring threads on neighbouring items."""
        with (
            loop(tirx.ceildiv(index(count), self.count)) as turn,
            when((item := let(turn * self.count + self.number)) < count),
        ):
            yield item


@contextmanager
def launch(vendor: Vendor, blocks: Sequence[Expr], threads: int) -> Iterator[Thread]:
    """The block is one GPU kernel."""
    with ExitStack() as stack:
        axes = [(f"blockIdx.{axis}", extent) for axis, extent in zip("xyz", blocks, strict=False)]
        *block, number = (
            index(stack.enter_context(T.launch_thread(name, cast("int32", index(extent)))))
            for name, extent in (*axes, ("threadIdx.x", threads))
        )
        # Otherwise NVRTC spills registers in order to fit more blocks on a multiprocessor.
        stack.enter_context(T.attr(0, "tirx.launch_bounds_min_blocks_per_sm", 1))
        yield Thread(vendor, block, number, threads)


def load_four(buffer: Buffer, *position: Expr) -> list[Expr]:
    """Four floats by one 16-byte load."""
    vector = let(load(buffer, *position, lanes=4))
    return [tirx.Shuffle([vector], [i]) for i in range(4)]


def sigmoid(x: Expr) -> Expr:
    """1 / (1 + e**-x)."""
    return splat(1.0, 1) / (splat(1.0, 1) + tirx.exp(splat(0.0, 1) - x))


def tanh(x: Expr) -> Expr:
    """Through `exp`, since ROCm has no maths library at hand."""
    return sigmoid(x * splat(2.0, 1)) * splat(2.0, 1) - splat(1.0, 1)
