"""What the kernels need to know of an instruction set: its vectors, its tiles and its byte dot product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from precast.quantize.formats import Packing
from precast.runtime.system.hardware import Needs
from precast.targets.catalog import NEEDS
from precast.targets.codegen.tir import Expr, allocate, bitcast, cast, lanes_of, let, load, loop, splat, store

UNSIGNED_OFFSET = 128


class Dot(Protocol):
    """A dot product that sums a group exactly. Each int32 lane of `weights` and `inputs` holds four bytes."""

    @property
    def unsigned(self) -> bool:
        """Whether `add` reads weights as unsigned, so that signed ones need `UNSIGNED_OFFSET` added."""

    @property
    def halves(self) -> bool:
        """Whether a sum is two int16 halves, of each word's first two products and of its others.

        The weights are then unsigned. The halves may wrap on the way, but must end within their range.
        """

    def translate(self, table: Sequence[int], indices: Expr) -> Expr:
        """Replace each byte of `indices` with that entry of a table of up to 16 bytes."""

    def start(self, lanes: int) -> Expr:
        """Return an empty sum."""

    def add(self, total: Expr, weights: Expr, inputs: Expr) -> Expr:
        """Return `total` plus the four products of each lane."""

    def finish(self, total: Expr) -> Expr:
        """Return the sum as int32 lanes."""

    def multiply(self, total: Expr, factors: Expr) -> Expr:
        """Return the sum as int32 lanes, after multiplying each of its own lanes by that lane of `factors`."""


@dataclass(frozen=True)
class PortableDot:
    """A dot product in plain arithmetic, for any CPU."""

    unsigned: bool = False

    @property
    def halves(self) -> bool:
        return False

    def translate(self, table: Sequence[int], indices: Expr) -> Expr:
        # A loop, since TVM and LLVM take minutes over a kernel's worth of selects.
        size = 4 * lanes_of(indices)
        octets = allocate((16 + size,), "int8")  # the table, and then the indices
        store(octets, 0, value=_byte_table(table, 16))
        store(octets, 16, value=bitcast("int8", indices))
        with loop(size) as i:
            store(octets, 16 + i, value=load(octets, load(octets, 16 + i)))
        return let(bitcast("int32", load(octets, 16, lanes=size)))

    def start(self, lanes: int) -> Expr:
        return splat(0, lanes, "int32")

    def add(self, total: Expr, weights: Expr, inputs: Expr) -> Expr:
        def byte(word: Expr, which: int, dtype: str) -> Expr:
            return cast("int32", cast(dtype, word >> splat(8 * which, lanes_of(word), "int32")))

        for which in range(4):
            total += byte(weights, which, "uint8" if self.unsigned else "int8") * byte(inputs, which, "int8")
        return total

    def finish(self, total: Expr) -> Expr:
        return total

    def multiply(self, total: Expr, factors: Expr) -> Expr:
        return total * factors


class X86Dot(PortableDot):
    """What the dot products of x86 share: `vpshufb` looks bytes up in a table of 16."""

    def translate(self, table: Sequence[int], indices: Expr) -> Expr:
        size = 4 * lanes_of(indices)
        intrinsic = {32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[size]
        return bitcast("int32", _x86(f"int8x{size}", intrinsic, _byte_table(table, size), bitcast("int8", indices)))


@dataclass(frozen=True)
class VnniDot(X86Dot):
    """A dot product in one `vpdpbusd` instruction."""

    unsigned: bool = True

    def add(self, total: Expr, weights: Expr, inputs: Expr) -> Expr:
        return _x86("int32x16", "avx512.vpdpbusd.512", total, bitcast("int8", weights), bitcast("int8", inputs))


class X86ByteDot(X86Dot):
    """A dot product of 8-bit codes by `vpmaddubsw`.

    It saturates on unsigned weights, so each weight's sign moves to its input: 2 * 128 * 127 fits an int16.
    """

    def add(self, total: Expr, weights: Expr, inputs: Expr) -> Expr:
        weights = let(bitcast("int8", weights))
        inputs = let(bitcast("int8", inputs))
        lanes = lanes_of(weights)
        magnitudes = tirx.call_llvm_pure_intrin(f"int8x{lanes}", "llvm.abs", weights, tirx.const(False, "bool"))
        if lanes == 32:
            signed = _x86("int8x32", "avx2.psign.b", inputs, weights)
        else:  # AVX-512 has no `vpsignb`, and subtracts under a mask
            zero = splat(0, lanes, "int8")
            signed = tirx.Select(weights < zero, zero - inputs, inputs)
        return total + _add_pairs(_multiply_pairs(magnitudes, signed))


class X86NibbleDot(X86Dot):
    """A dot product of narrow codes. Half a run's products fit an int16 (16 * 15 * 127), so it widens only once."""

    @property
    def halves(self) -> bool:
        return True

    def start(self, lanes: int) -> Expr:
        return splat(0, 2 * lanes, "int16")

    def add(self, total: Expr, weights: Expr, inputs: Expr) -> Expr:
        return total + _multiply_pairs(bitcast("int8", weights), bitcast("int8", inputs))

    def finish(self, total: Expr) -> Expr:
        return _add_pairs(total)

    def multiply(self, total: Expr, factors: Expr) -> Expr:
        return _add_pairs(bitcast("int16", total), bitcast("int16", factors))


class ArmDot(PortableDot):
    """A dot product in one `sdot` instruction."""

    def translate(self, table: Sequence[int], indices: Expr) -> Expr:
        operands = _byte_table(table, 16), bitcast("int8", indices)
        return bitcast("int32", tirx.call_llvm_pure_intrin("int8x16", "llvm.aarch64.neon.tbl1", *operands))

    def add(self, total: Expr, weights: Expr, inputs: Expr) -> Expr:
        operands = bitcast("int8", weights), bitcast("int8", inputs)
        return tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", total, *operands)


def _signed(byte: int) -> int:
    return (byte + 128) % 256 - 128


def _byte_table(values: Sequence[int], size: int) -> Expr:
    """Return a vector of `size` bytes in which each 16 start with `values`."""
    entries = [tirx.const(_signed(values[i % len(values)]), "int8") for i in range(16)]
    return tirx.Shuffle(entries * (size // 16), list(range(size)))


def _x86(dtype: str, intrinsic: str, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.x86.{intrinsic}", *arguments)


def _multiply_pairs(unsigned: Expr, signed: Expr) -> Expr:
    lanes = lanes_of(signed) // 2
    return _x86(f"int16x{lanes}", {16: "avx2.pmadd.ub.sw", 32: "avx512.pmaddubs.w.512"}[lanes], unsigned, signed)


def _add_pairs(halves: Expr, factors: Expr = None) -> Expr:
    lanes = lanes_of(halves) // 2
    intrinsic = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    return _x86(f"int32x{lanes}", intrinsic, halves, splat(1, 2 * lanes, "int16") if factors is None else factors)


@dataclass(frozen=True)
class Tile:
    """How many tokens and vectors of outputs a matmul keeps in registers."""

    tokens: int
    vectors: int


@dataclass(frozen=True)
class InstructionSet:
    """All that distinguishes one CPU target from another."""

    name: str
    needs: Needs
    llvm_cpu: str
    llvm_features: tuple[str, ...]
    lanes: int  # float32 or int32 values in a vector
    accumulators: int  # registers that can be spared for running sums
    dots: dict[Packing, Dot]  # for integer weights
    tiles: dict[Packing, Tile]  # for integer weights; every float matmul takes `PLAIN`'s
    lines_ahead: int = 16  # how far ahead in each stream of weights a matmul asks for them


AVX512_VNNI = InstructionSet(
    name="cpu-avx512vnni",
    needs=NEEDS["cpu-avx512vnni"],
    llvm_cpu="x86-64-v4",
    llvm_features=("+avx512vnni", "-prefer-256-bit", "+fast-dpwssd"),  # without the last, LLVM splits `vpdpwssd` in two
    lanes=16,
    accumulators=24,
    dots={Packing.BYTES: VnniDot(), Packing.NIBBLES: VnniDot(), Packing.PLANES: VnniDot()},
    tiles={
        Packing.BYTES: Tile(4, 2),
        Packing.NIBBLES: Tile(4, 2),
        Packing.PLANES: Tile(4, 2),
        Packing.PLAIN: Tile(8, 2),
    },
    lines_ahead=48,
)
AVX512 = InstructionSet(
    name="cpu-avx512",
    needs=NEEDS["cpu-avx512"],
    llvm_cpu="x86-64-v4",
    llvm_features=("-prefer-256-bit",),
    lanes=16,
    accumulators=24,
    dots={Packing.BYTES: X86ByteDot(), Packing.NIBBLES: X86NibbleDot(), Packing.PLANES: X86NibbleDot()},
    tiles={
        Packing.BYTES: Tile(8, 1),
        Packing.NIBBLES: Tile(4, 2),
        Packing.PLANES: Tile(4, 2),
        Packing.PLAIN: Tile(8, 2),
    },
    lines_ahead=48,
)
AVX2 = InstructionSet(
    name="cpu-avx2",
    needs=NEEDS["cpu-avx2"],
    llvm_cpu="x86-64-v3",
    llvm_features=(),
    lanes=8,
    accumulators=12,
    dots={Packing.BYTES: X86ByteDot(), Packing.NIBBLES: X86NibbleDot(), Packing.PLANES: X86NibbleDot()},
    tiles={
        Packing.BYTES: Tile(4, 2),
        Packing.NIBBLES: Tile(4, 2),
        Packing.PLANES: Tile(2, 4),
        Packing.PLAIN: Tile(4, 2),
    },
)
ARM64 = InstructionSet(
    name="cpu-arm64",
    needs=NEEDS["cpu-arm64"],
    llvm_cpu="generic",
    llvm_features=("+neon", "+dotprod"),
    lanes=4,
    accumulators=24,
    dots={Packing.BYTES: ArmDot(), Packing.NIBBLES: ArmDot(), Packing.PLANES: ArmDot()},
    tiles={
        Packing.BYTES: Tile(4, 4),
        Packing.NIBBLES: Tile(4, 4),
        Packing.PLANES: Tile(4, 4),
        Packing.PLAIN: Tile(4, 4),
    },
)
PORTABLE = InstructionSet(
    name="cpu-portable",
    needs=NEEDS["cpu-portable"],
    llvm_cpu="generic",
    llvm_features=(),
    lanes=4,
    accumulators=8,
    dots={Packing.BYTES: PortableDot(), Packing.NIBBLES: PortableDot(), Packing.PLANES: PortableDot()},
    tiles={
        Packing.BYTES: Tile(2, 2),
        Packing.NIBBLES: Tile(2, 2),
        Packing.PLANES: Tile(2, 2),
        Packing.PLAIN: Tile(4, 2),
    },
)
INSTRUCTION_SETS = (AVX512_VNNI, AVX512, AVX2, ARM64, PORTABLE)  # fastest first
