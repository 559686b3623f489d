"""What the GPU kernels need of a vendor, and the threads, warps and launches that they are written with.

A warp here is always 32 threads: NVIDIA's warp, a wavefront on RDNA, or half a wavefront on CDNA. So the same kernels
serve all three, and emulating one says something of the others. Only matrix instructions take a whole wave, whose size
is the vendor's.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.targets.codegen.tir import Buffer, Expr, allocate, cast, index, let, loop, opaque, splat, store, when
from precast.targets.gpu.fragments import Element, Fragments
from precast.targets.layout.tiling import ceil_div

WARP_SIZE = 32


class AsyncCopies(Protocol):
    """Copies from global to shared memory that a thread starts, and waits for later."""

    def start(self, destination: Expr, source: Expr) -> None:
        """Start to copy 16 aligned bytes between two addresses."""

    def commit(self) -> None:
        """Make a group of the copies that were started since the last one."""

    def wait(self, pending: int) -> None:
        """Wait for all of this thread's groups but the latest `pending`."""


class Vendor(Protocol):
    """The few operations that have no portable spelling."""

    @property
    def max_threads(self) -> int:
        """The most threads that a block may have."""

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block may take from `allocate_shared`."""

    @property
    def fragments(self) -> Fragments:
        """The layout of the operands of `multiply`."""

    @property
    def has_float8(self) -> bool:
        """Whether `multiply` takes `Element.FLOAT8`."""

    @property
    def copies(self) -> AsyncCopies | None:
        """The instructions that fill shared memory in the background, if there are any."""

    def allocate_shared(self, words: int) -> Buffer:
        """Return int32 shared memory of up to `shared_bytes`. A launch may call this once."""

    def barrier(self) -> None:
        """Wait for the whole block, and see what it wrote to shared memory."""

    def shuffle_xor(self, value: Expr, distance: int) -> Expr:
        """Return the 32-bit `value` of lane `own lane ^ distance`. The whole warp must call it."""

    def multiply(
        self, element: Element, sums: Buffer, first: Expr, left: Sequence[Sequence[Expr]], right: Sequence[Expr]
    ) -> None:
        """Run a matrix instruction on int32 words, adding to a local array from `first` on. The whole wave must."""

    def pack_halves(self, low: Expr, high: Expr) -> Expr:
        """Round two float32 to float16, and return them in an int32."""

    def repeat_half(self, word: Expr, half: int) -> Expr:
        """Return an int32 with the low (0) or the high (1) float16 of `word` in both halves."""

    def fma_halves(self, a: Expr, b: Expr, c: Expr) -> Expr:
        """Return `a * b + c` for int32 that each hold two float16."""

    def exp2(self, x: Expr) -> Expr:
        """Return 2**x by one instruction. Its least results may be zero."""

    def fence(self) -> None:
        """Order this thread's reads and writes of global memory, as all other blocks see them."""

    def increment(self, counters: Buffer, number: Expr) -> Expr:
        """Add one to an int32 in global memory atomically, and return what it was."""

    def pin(self, value: Expr) -> Expr:
        """Return an int64 that the backend keeps, where it would compute it again at each turn of a loop."""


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
    def consecutive(self, count: Expr) -> Iterator[Expr]:
        """Loop over this thread's share of `count` items, which all come before the next thread's."""
        share = opaque(ceil_div(index(count), self.count))
        with loop(share) as turn, when((item := opaque(self.number * share + turn)) < count):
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


@contextmanager
def unrolled(count: int) -> Iterator[Expr]:
    """Count up to `count` in a loop that the backend unrolls, so that the local arrays it indexes stay in registers."""
    if count == 1:
        yield index(0)
    else:
        with T.unroll(index(count)) as counter:
            yield counter


def filled(size: int, value: Expr) -> Buffer:
    """Return a local array with `value` in each element."""
    array = allocate((size,), str(value.ty.dtype))
    with unrolled(size) as i:
        store(array, i, value=value)
    return array


def sigmoid(x: Expr) -> Expr:
    """Return 1 / (1 + e**-x)."""
    return splat(1.0, 1) / (splat(1.0, 1) + tirx.exp(splat(0.0, 1) - x))


def tanh(x: Expr) -> Expr:
    """Return tanh(x), computed from `exp`, since ROCm targets link no maths library."""
    return sigmoid(x * splat(2.0, 1)) * splat(2.0, 1) - splat(1.0, 1)
