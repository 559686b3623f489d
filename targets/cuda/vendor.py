"""NVIDIA's spelling of what the GPU kernels need, in CUDA's built-ins and the functions of `prelude.cuh`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.targets.codegen.tir import Buffer, Expr, allocate, load
from precast.targets.gpu.device import AsyncCopies
from precast.targets.gpu.fragments import MMA, Element, Fragments

STATIC_SHARED_BYTES = 48 << 10  # what a block may have on every CUDA GPU without asking
SMALL_ARRAYS_BYTES = 1 << 10  # the most that a kernel has beside `allocate_shared`


@dataclass(frozen=True)
class CpAsync:
    """The `AsyncCopies` of every NVIDIA GPU since sm80."""

    def start(self, destination: Expr, source: Expr) -> None:
        _call("precast_copy", destination, source)

    def commit(self) -> None:
        _call("precast_commit")

    def wait(self, pending: int) -> None:
        _call(f"precast_wait<{pending}>")


@dataclass(frozen=True)
class Nvidia:
    """The `Vendor` for NVIDIA GPUs."""

    has_float8: bool = False
    max_threads: int = 512
    shared_bytes: int = 96 << 10  # sm86, sm89 and sm120 allow a block 99 KiB, and two such blocks fit an H100
    fragments: Fragments = MMA
    copies: AsyncCopies | None = CpAsync()

    def allocate_shared(self, words: int) -> Buffer:
        # The limit counts the small arrays too, but TVM asks for more only when this part alone reaches it.
        if 4 * words > STATIC_SHARED_BYTES - SMALL_ARRAYS_BYTES:
            words = max(words, STATIC_SHARED_BYTES // 4)
        return allocate((words,), "int32", "shared.dyn")

    def barrier(self) -> None:
        T.evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def shuffle_xor(self, value: Expr, distance: int) -> Expr:
        return tirx.call_extern(
            str(value.ty.dtype), "__shfl_xor_sync", tirx.const(2**32 - 1, "uint32"), value, distance
        )

    def multiply(
        self, element: Element, sums: Buffer, first: Expr, left: Sequence[Sequence[Expr]], right: Sequence[Expr]
    ) -> None:
        in_turn = (word for words in zip(*left, strict=True) for word in words)
        _call(f"precast_mma_{element.value}", tirx.address_of(load(sums, first)), *in_turn, *right)

    def pack_halves(self, low: Expr, high: Expr) -> Expr:
        return tirx.call_pure_extern("int32", "precast_pack_halves", low, high)

    def repeat_half(self, word: Expr, half: int) -> Expr:
        return tirx.call_pure_extern("int32", f"precast_repeat_half<{half}>", word)

    def fma_halves(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return tirx.call_pure_extern("int32", "precast_fma_halves", a, b, c)

    def exp2(self, x: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "precast_exp2", x)

    def fence(self) -> None:
        _call("__threadfence")

    def increment(self, counters: Buffer, number: Expr) -> Expr:
        return tirx.call_extern("int32", "atomicAdd", tirx.address_of(load(counters, number)), 1)

    def pin(self, value: Expr) -> Expr:
        return tirx.call_extern("int64", "precast_pin", value)


def _call(name: str, *arguments: Expr) -> None:
    T.evaluate(tirx.call_extern("int32", name, *arguments))
