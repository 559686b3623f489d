"""Convert weights that were quantized elsewhere to the kernels' formats, keeping their values.

A front end only unpacks its own layout into a `Weight`, with whatever groups and scale type that has. `convert`
then makes the groups 32 inputs long and the scales float16, and says what must go around the matmul.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.graph.fold import evaluate
from precast.compiler.graph.onnx_file import tensor_of
from precast.quantize.constants import constant_shape
from precast.quantize.formats import FOREIGN_FORMATS, FORMATS, GROUP, UNPACKED, Format, format_of
from precast.quantize.weight import Reader, Weight
from precast.runtime.errors import ModelError

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Conversion:
    """The original's product with `x` is `(x[input_order] @ weight.T) * output_scales * tensor_scale`."""

    name: str
    weight: Weight
    input_order: NDArray[np.intp] | None = None  # for act-order
    output_scales: Floats | None = None  # this or the next is taken out of scales that float16 cannot hold
    tensor_scale: float = 1.0
    scale_error: float = 0.0  # the most that a scale was still rounded by, as a share of the largest


def integer_weight(
    bits: int, shape: tuple[int, int], codes: Reader, scales: Reader, zeros: Reader, g_idx: NDArray[Any]
) -> Weight:
    """Return unsigned codes and zero points in the narrowest format that holds them, which may be `UNPACKED`."""
    unpacked = Weight(UNPACKED, shape, codes, scales, zeros, g_idx)
    if not _has_whole_groups(g_idx):
        return unpacked
    middle = np.uint8(1 << bits - 1)
    grouped = (x for x in FORMATS.values() if not x.is_rotated and not _is_kept_whole(x))
    wide_enough = (x for x in grouped if x.is_integer and x.bits >= bits)
    for format in sorted(wide_enough, key=lambda format: format.bits):
        if format.has_zeros:
            return replace(unpacked, format=format)
        if (zeros() == middle).all():
            return Weight(format, shape, lambda: (codes() - middle).view(np.int8), scales, None, g_idx)
    return unpacked


def unpack_fields(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Split each row of little-endian integers into its fields of 2, 4 or 8 bits, lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    fields = [octets >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(len(words), -1)


def as_unsigned(codes: NDArray[Any]) -> NDArray[np.uint8]:
    """Shift signed codes up by half their range, which changes no value if their zero points are shifted too."""
    dtype = ir.DataType.from_numpy(codes.dtype)
    shift = 1 << dtype.bitwidth - 1 if dtype.is_signed() else 0
    return (codes.astype(np.int16) + shift).astype(np.uint8)


def read_dequantize_linear(node: ir.Node, transposed: bool) -> Weight | None:
    """Return the weight of any `DequantizeLinear` of constants, or None if no `Weight` can express it."""
    codes, scales, zeros = (*node.inputs, None)[:3]
    assert codes is not None and scales is not None
    if len(stored_shape := constant_shape(codes)) != 2:
        return None
    outputs, inputs = stored_shape[::-1] if transposed else stored_shape
    dtype = ir.DataType.from_numpy(evaluate(codes).dtype) if codes.producer() else tensor_of(codes).dtype
    block_size = node.attributes.get_int("block_size", 0)
    along_inputs = node.attributes.get_int("axis", 1) % 2 == (0 if transposed else 1)
    if along_inputs != bool(block_size) and math.prod(constant_shape(scales)) != 1:
        return None
    g_idx = np.arange(inputs) // (block_size or inputs)

    def read_codes() -> NDArray[Any]:
        return evaluate(codes).T if transposed else evaluate(codes)

    def by_group(array: NDArray[Any]) -> NDArray[Any]:
        array = (array.T if transposed else array) if block_size else array.reshape(-1, 1)
        return np.broadcast_to(array, (outputs, g_idx[-1] + 1))

    def read_scales() -> NDArray[Any]:
        return by_group(evaluate(scales))

    def read_zeros() -> NDArray[Any]:
        return by_group(evaluate(zeros) if zeros else np.zeros(constant_shape(scales), dtype.numpy()))

    if dtype.is_integer() and dtype.bitwidth in (4, 8):
        unsigned = (lambda: as_unsigned(read_codes())), read_scales, (lambda: as_unsigned(read_zeros()))
        return integer_weight(dtype.bitwidth, (outputs, inputs), *unsigned, g_idx)
    has_format = any(format.is_quantized and format.code_type == dtype for format in FORMATS.values())
    if has_format and _has_whole_groups(g_idx) and not read_zeros().astype(np.float32).any():
        return Weight(format_of(dtype), (outputs, inputs), read_codes, read_scales, None, g_idx)
    return None


def convert(name: str, foreign: Weight, *, scale_each_output: bool) -> Conversion:
    """Regroup a quantized weight for the kernels. A table's rows are gathered, so it cannot `scale_each_output`."""
    if _is_kept_whole(foreign.format):
        return Conversion(name, foreign)
    read_scales = foreign.scales
    read_zeros = foreign.zeros
    assert read_scales is not None
    scales = read_scales().astype(np.float32)
    _require_convertible(name, foreign, scales)
    order = np.argsort(foreign.groups, kind="stable")
    columns = foreign.groups[order][::GROUP]
    input_order = order if (np.diff(foreign.groups) < 0).any() else None
    output_scales = _output_scales(scales) if scale_each_output else None
    tensor_scale = 1.0 if scale_each_output else _tensor_scale(scales)
    divisor = tensor_scale if output_scales is None else output_scales[:, None]
    weight = Weight(
        foreign.format,
        foreign.shape,
        foreign.codes if input_order is None else lambda: foreign.codes()[:, order],
        lambda: (read_scales().astype(np.float32) / divisor)[:, columns].astype(np.float16),
        None if read_zeros is None else lambda: read_zeros()[:, columns],
    )
    return Conversion(name, weight, input_order, output_scales, tensor_scale, _float16_error(scales / divisor))


def asymmetric_bytes(name: str) -> ModelError:
    """Return the error for 8-bit weights that have zero points."""
    return ModelError(
        f"{name} has 8-bit weights with zero points, and the kernels' 8-bit formats are symmetric. "
        "Compile from the unquantized model."
    )


def _is_kept_whole(format: Format) -> bool:
    """Whether a format is made for one kind of foreign weight, whose groups and scales are then the kernels'."""
    return bool(format.codebook) or format in FOREIGN_FORMATS


def _require_convertible(name: str, foreign: Weight, scales: Floats) -> None:
    if foreign.groups.min() < 0 or foreign.groups.max() >= scales.shape[1]:
        raise ModelError(f"{name} refers to groups that it has no scales for. Download the model again.")
    if not _has_whole_groups(foreign.groups):
        raise ModelError(
            f"{name} is quantized in groups that are not a multiple of {GROUP} inputs, which the kernels need. "
            "Compile from the unquantized model."
        )
    if foreign.format == UNPACKED:
        raise asymmetric_bytes(name)
    if not np.isfinite(scales).all():
        raise ModelError(f"{name} has NaN or infinite scales. Use an undamaged copy of the model.")


def _has_whole_groups(g_idx: NDArray[Any]) -> bool:
    """Whether, with the inputs sorted by group, each run of `GROUP` lies within one group."""
    in_order = np.sort(g_idx)
    return np.array_equal(in_order[::GROUP].repeat(GROUP)[: len(in_order)], in_order)


def _output_scales(scales: Floats) -> Floats | None:
    """Return a factor to take out of each row of scales, or None if float16 holds them as they are."""
    if not _float16_error(scales):
        return None
    largest = np.abs(scales).max(axis=1)
    # A row's only scale moves out whole. Otherwise a power of two moves out, which changes no digits.
    alone = (scales == scales[:, :1]).all(axis=1) & (largest > 0)
    return np.where(alone, scales[:, 0], np.ldexp(np.float32(1), np.frexp(largest)[1]))


def _tensor_scale(scales: Floats) -> float:
    """Return a power of two to take out of scales that are too small or too large for float16, or else 1."""
    power = 2.0 ** int(np.frexp(float(np.abs(scales).max()) or 1.0)[1])
    return power if 2 * _float16_error(scales / power) < _float16_error(scales) else 1.0


def _float16_error(scales: Floats) -> float:
    """Return the most that float16 rounds a scale by, as a share of the largest."""
    with np.errstate(over="ignore"):
        return float(np.abs(scales.astype(np.float16) - scales).max()) / (float(np.abs(scales).max()) or 1.0)
