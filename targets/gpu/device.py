"""What the GPU kernels need of a vendor, and the threads, warps and launches that they are written with.

A warp here is always 32 threads: NVIDIA's warp, a wavefront on RDNA, or half a wavefront on CDNA. So the same kernels
serve all three, and emulating one says something of the others.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.targets.codegen.tir import Buffer, Expr, cast, index, let, load, loop, splat, when
from precast.targets.layout.tiling import ceil_div

WARP_SIZE = 32


class Vendor(Protocol):
    """The few operations that have no portable spelling."""

    @property
    def max_threads(self) -> int:
        """The most threads that a block may have."""

    @property
    def tensor_cores(self) -> bool:
        """Whether `wmma` fragments exist."""

    def barrier(self) -> None:
        """Wait for the whole block, and see what it wrote to shared memory."""

    def shuffle_xor(self, value: Expr, distance: int) -> Expr:
        """Return the 32-bit `value` of lane `own lane ^ distance`. The whole warp must call it."""


@dataclass(frozen=True)
class Thread:
    """A thread's place in a launch."""

    vendor: Vendor
    block: list[Expr]  # blockIdx
    number: Expr  # threadIdx.x
    count: int  # blockDim.x

    @property
    def lane(self) -> Expr:
        return self.number % WARP_SIZE

    @property
    def warp(self) -> Expr:
        return self.number // WARP_SIZE

    def warp_reduce(self, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
        """Reduce `value` over the warp, and return the result in every lane."""
        value = let(value)
        for distance in (16, 8, 4, 2, 1):
            value = let(combine(value, let(self.vendor.shuffle_xor(value, distance))))
        return value

    @contextmanager
    def strided(self, count: Expr) -> Iterator[Expr]:
        """Loop over this thread's share of `count` items, with neighbouring threads on neighbouring items."""
        with (
            loop(ceil_div(index(count), self.count)) as turn,
            when((item := let(turn * self.count + self.number)) < count),
        ):
            yield item


@contextmanager
def launch(vendor: Vendor, blocks: Sequence[Expr], threads: int) -> Iterator[Thread]:
    """Make the body of the `with` statement one GPU kernel, on a grid of `blocks`."""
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
    """Load four floats with one 16-byte instruction."""
    vector = let(load(buffer, *position, lanes=4))
    return [tirx.Shuffle([vector], [i]) for i in range(4)]


def sigmoid(x: Expr) -> Expr:
    """Return 1 / (1 + e**-x)."""
    return splat(1.0, 1) / (splat(1.0, 1) + tirx.exp(splat(0.0, 1) - x))


def tanh(x: Expr) -> Expr:
    """Return tanh(x), computed from `exp`, since ROCm targets link no maths library."""
    return sigmoid(x * splat(2.0, 1)) * splat(2.0, 1) - splat(1.0, 1)
