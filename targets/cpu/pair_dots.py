"""Integer attention's instructions. x86 has one for each, and other CPUs get the same from plain arithmetic."""

from collections.abc import Mapping, Sequence

from tvm import tirx

from precast.targets.codegen import kv_codes
from precast.targets.codegen.tir import Expr, Variable, bitcast, cast, lanes_of, let, opaque, splat
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.vector import pinned, shuffle

# By a vector's bytes: the intrinsic, and the CPU feature that it needs.
VPMADDWD = {16: ("sse2.pmadd.wd", None), 32: ("avx2.pmadd.wd", "avx2"), 64: ("avx512.pmaddw.d.512", "avx512bw")}
VPDPWSSD = {64: ("avx512.vpdpwssd.512", "avx512_vnni")}
VPMADDUBSW = {32: ("avx2.pmadd.ub.sw", "avx2"), 64: ("avx512.pmaddubs.w.512", "avx512bw")}
VPSHUFB = {32: ("avx2.pshuf.b", "avx2"), 64: ("avx512.pshuf.b.512", "avx512bw")}


def add_word_products(isa: InstructionSet, sums: Sequence[Variable], lefts: Sequence[Expr], right: Expr) -> None:
    """Multiply each of `lefts` by `right` in int16 lanes, and add each two products to an int32 lane of its sum."""
    if intrinsic := _find(isa, VPDPWSSD, 2 * lanes_of(right)):
        for total, left in zip(sums, lefts, strict=True):
            total.set(pinned(tirx.call_llvm_pure_intrin("int32x16", intrinsic, total.get(), left, right)))
    else:
        _accumulate(sums, [_multiply_words(isa, left, right) for left in lefts])


def add_byte_products(isa: InstructionSet, sums: Sequence[Variable], unsigned: Expr, signed: Sequence[Expr]) -> None:
    """Multiply `unsigned` by each of `signed` in bytes, and add each two products to an int16 lane of its sum."""
    _accumulate(sums, [_multiply_bytes(isa, unsigned, own) for own in signed])


def _accumulate(sums: Sequence[Variable], products: Sequence[Expr]) -> None:
    products = [pinned(opaque(product)) for product in products]  # multiplying first keeps adds off the multipliers
    for total, product in zip(sums, products, strict=True):
        total.set(pinned(total.get() + product))


def _multiply_words(isa: InstructionSet, left: Expr, right: Expr) -> Expr:
    lanes = lanes_of(left)
    if intrinsic := _find(isa, VPMADDWD, 2 * lanes):
        return tirx.call_llvm_pure_intrin(f"int32x{lanes // 2}", intrinsic, left, right)
    even, odd = ([cast("int32", shuffle([x], range(first, lanes, 2))) for x in (left, right)] for first in (0, 1))
    return even[0] * even[1] + odd[0] * odd[1]


def _multiply_bytes(isa: InstructionSet, unsigned: Expr, signed: Expr) -> Expr:
    lanes = lanes_of(signed) // 2
    if intrinsic := _find(isa, VPMADDUBSW, 2 * lanes):
        return tirx.call_llvm_pure_intrin(f"int16x{lanes}", intrinsic, unsigned, signed)
    left, right = let(bitcast("int16", unsigned)), let(bitcast("int16", signed))
    byte, eight = splat(255, lanes, "int16"), splat(8, lanes, "int16")
    return (left & byte) * ((right << eight) >> eight) + ((left >> eight) & byte) * (right >> eight)


def look_up_levels(isa: InstructionSet, pairs: Expr, nibble: Expr) -> Expr:
    """Return the level of nibble 0 or 1 of each byte."""
    size = lanes_of(pairs)
    moved = bitcast("int8", bitcast("int16", pairs) >> splat(cast("int16", 4 * nibble), size // 2))
    if intrinsic := _find(isa, VPSHUFB, size):
        table = shuffle([splat(level, 1, "int8") for level in kv_codes.LEVELS * (size // 16)], range(size))
        return tirx.call_llvm_pure_intrin(f"int8x{size}", intrinsic, table, moved & splat(15, size, "int8"))
    return kv_codes.level(moved)


def _find(isa: InstructionSet, intrinsics: Mapping[int, tuple[str, str | None]], size: int) -> str | None:
    if isa.needs.architecture != "x86_64" or size not in intrinsics:
        return None
    name, feature = intrinsics[size]
    return f"llvm.x86.{name}" if feature in (None, *isa.needs.cpu_features) else None
