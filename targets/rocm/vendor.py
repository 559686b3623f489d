"""AMD's spelling of what the GPU kernels need, in LLVM's intrinsics and the functions of `prelude.ll`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.targets.codegen.tir import Buffer, Expr, allocate, bitcast, cast, load, store
from precast.targets.gpu.fragments import Element, Fragments


@dataclass(frozen=True)
class Amd:
    """The `Vendor` for AMD GPUs."""

    fragments: Fragments
    max_threads: int = 256  # TVM declares this limit in every kernel
    shared_bytes: int = 63 << 10  # of 64 KiB, which leaves room for a kernel's small arrays
    has_float8: bool = False  # gfx942's has another bias, and reads a negative zero as NaN
    copies: None = None

    def allocate_shared(self, words: int) -> Buffer:
        return allocate((words,), "int32", "shared")

    def barrier(self) -> None:
        T.evaluate(tirx.call_extern("int32", "precast_barrier"))

    def shuffle_xor(self, value: Expr, distance: int) -> Expr:
        """Shuffle by the lane's index in its wavefront, since a warp may be the upper half of one."""
        within = tirx.const(0, "int32")
        for half in ("lo", "hi"):
            within = tirx.call_llvm_pure_intrin("int32", f"llvm.amdgcn.mbcnt.{half}", -1, within)
        moved = tirx.call_llvm_intrin(
            "int32", "llvm.amdgcn.ds.bpermute", (within ^ distance) * 4, bitcast("int32", value)
        )
        return bitcast(str(value.ty.dtype), moved)

    def multiply(
        self, element: Element, sums: Buffer, first: Expr, left: Sequence[Sequence[Expr]], right: Sequence[Expr]
    ) -> None:
        self.matrix_instruction(element, sums, first, right, left[0])

    def matrix_instruction(
        self, element: Element, sums: Buffer, first: Expr, a_words: Sequence[Expr], b_words: Sequence[Expr]
    ) -> None:
        """Run the MFMA or WMMA instruction that takes these words as its A and its B."""
        a, b = _vector(a_words), _vector(b_words)
        start = load(sums, first, lanes=self.fragments.own_sums)
        if element is Element.FLOAT16:
            a, b = bitcast("float16", a), bitcast("float16", b)
        if self.fragments.is_mirrored:
            signed, clamped = tirx.const(1, "bool"), tirx.const(0, "bool")
            name = "wmma.f32.16x16x16.f16" if element is Element.FLOAT16 else "wmma.i32.16x16x16.iu8"
            operands = [a, b, start] if element is Element.FLOAT16 else [signed, a, signed, b, start, clamped]
        else:
            name = "mfma.f32.16x16x16f16" if element is Element.FLOAT16 else "mfma.i32.16x16x16i8"
            if element is Element.INT8 and len(a_words) == 2:
                name, a, b = "mfma.i32.16x16x32.i8", bitcast("int64", a), bitcast("int64", b)
            operands = [a, b, start, *[tirx.const(0, "int32")] * 3]  # nothing is broadcast between lanes
        store(sums, first, value=tirx.call_llvm_intrin(str(start.ty.dtype), f"llvm.amdgcn.{name}", *operands))

    def pack_halves(self, low: Expr, high: Expr) -> Expr:
        return bitcast("int32", cast("float16", _vector([low, high])))

    def repeat_half(self, word: Expr, half: int) -> Expr:
        return bitcast("int32", tirx.Shuffle([bitcast("float16", word)], [half, half]))

    def fma_halves(self, a: Expr, b: Expr, c: Expr) -> Expr:
        halves = (bitcast("float16", x) for x in (a, b, c))
        return bitcast("int32", tirx.call_llvm_pure_intrin("float16x2", "llvm.fma", *halves))

    def exp2(self, x: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin("float32", "llvm.amdgcn.exp2", x)

    def fence(self) -> None:
        T.evaluate(tirx.call_extern("int32", "precast_fence"))

    def increment(self, counters: Buffer, number: Expr) -> Expr:
        return tirx.call_extern("int32", "precast_increment", tirx.address_of(load(counters, number)))

    def pin(self, value: Expr) -> Expr:
        return value


def _vector(scalars: Sequence[Expr]) -> Expr:
    return tirx.Shuffle(list(scalars), list(range(len(scalars)))) if len(scalars) > 1 else scalars[0]
