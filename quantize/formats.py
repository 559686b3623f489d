"""The formats that a weight can be held in.

Quantizers, the graph, the layout and the kernels all work from a format's properties. Only this file and the options
know a format by its name.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from onnx_ir import DataType

GROUP = 32
"""The number of consecutive inputs that share a scale. The kernels quantize activations in the same groups."""

STEP_GROUP = 16
"""The number of consecutive inputs that share a step, in a rotated format."""

FORMAT_LABEL = "precast.format"
"""The key under which the metadata of the nodes that dequantize a weight names its format."""


class QuantizeError(ValueError):
    """The weights cannot be held in the format asked for."""


class Packing(Enum):
    """How codes lie in memory for the kernels. `targets/layout/panels.py` draws each one."""

    PLAIN = auto()  # one array element for each code
    BYTES = auto()  # four codes in a 32-bit word
    NIBBLES = auto()  # narrower codes, in bit planes of four, two or one bits
    PLANES = auto()  # bit planes of rotated codes, as `targets/layout/rotated.py` draws them


@dataclass(frozen=True)
class Format:
    """What a weight's numbers mean: its value is `(code - zero point) * scale`, where the format has those.

    A rotated format holds a matrix for inputs that are smoothed and then rotated (`rotation.py`). Each `code * step`
    is an exact int8, and a row has one scale, so its product with a token is one integer sum.

    A format with a `step_type` has two levels of scales: its value is `code * step * scale`, with a small step for
    each `run` of inputs and a float scale for each `span`. One with mins then takes away `min_step * min`.
    """

    name: str
    bits: int  # of one code
    code_type: DataType  # in ONNX, of the codes and the zero points
    packing: Packing | None  # None if no kernel reads the format
    levels: tuple[int, int] = (0, 0)  # the lowest and highest code that a quantizer may choose
    scale_type: DataType | None = None  # None if the codes are the values
    has_zeros: bool = False
    codebook: tuple[int, ...] = ()  # the only codes, if they are stored by index. No quantizer writes such a format
    steps: tuple[int, ...] = ()  # the whole numbers that a run of `STEP_GROUP` rotated codes may be multiplied by
    has_mins: bool = False  # they have the type and the shape of the scales, and their steps those of the steps
    step_type: DataType | None = None  # of a two-level format's steps
    run: int = GROUP  # the inputs that share such a step: a group, or half of one
    span: int | None = GROUP  # the inputs that share a scale, in whole groups. None is a row, or an expert's part of it

    @property
    def is_rotated(self) -> bool:
        return self.packing is Packing.PLANES

    @property
    def step_bits(self) -> int:
        """The size of a step's index, which is 0, 2 or 4 bits."""
        return 4 if len(self.steps) > 4 else 2 if self.steps else 0

    @property
    def is_quantized(self) -> bool:
        return self.scale_type is not None

    @property
    def is_integer(self) -> bool:
        """Whether the codes are integers, which a CPU multiplies by quantized activations."""
        return self.code_type.is_integer()

    @property
    def code_dtype(self) -> np.dtype[Any]:
        """The NumPy type of unpacked codes."""
        return unpacked_dtype(self.code_type)

    @property
    def bits_per_weight(self) -> float:
        """The size of a weight, with its share of its group's scale and zero point, or of its step."""
        if self.is_rotated:
            return self.bits + self.step_bits / STEP_GROUP
        scale_bits = self.scale_type.bitwidth / self.span if self.scale_type and self.span else 0
        step_bits = self.step_type.bitwidth / self.run if self.step_type else 0
        return self.bits + (scale_bits + step_bits) * (1 + self.has_mins) + self.bits * self.has_zeros / GROUP


def unpacked_dtype(dtype: DataType) -> np.dtype[Any]:
    """Return the NumPy type that holds a weight's part. An integer takes a whole byte, however few its bits."""
    return np.dtype(np.int8 if dtype.is_signed() else np.uint8) if dtype.is_integer() else dtype.numpy()


FLOAT32 = Format("float32", 32, DataType.FLOAT, Packing.PLAIN)
FLOAT16 = Format("float16", 16, DataType.FLOAT16, Packing.PLAIN)
BFLOAT16 = Format("bfloat16", 16, DataType.BFLOAT16, Packing.PLAIN)
INT8_G32 = Format("int8-g32", 8, DataType.INT8, Packing.BYTES, (-127, 127), DataType.FLOAT16)
INT4_G32 = Format("int4-g32", 4, DataType.UINT4, Packing.NIBBLES, (0, 15), DataType.FLOAT16, has_zeros=True)
FP8 = Format("fp8", 8, DataType.FLOAT8E4M3FN, Packing.BYTES, (-448, 448), DataType.FLOAT16)
MXFP4 = Format(
    "mxfp4",
    4,
    DataType.INT8,
    Packing.NIBBLES,
    scale_type=DataType.FLOAT8E8M0,
    codebook=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
)
"""Its codes are twice the 4-bit floats (E2M1), so that a CPU multiplies integers and ONNX Runtime can read them."""


def _foreign(name: str, bits: int, *, has_mins: bool = False, **properties: Any) -> Format:
    """Return a format with float16 scales. Its codes are unsigned if it has mins, and else signed."""
    lowest = 0 if has_mins else -(2 ** (bits - 1))
    levels = (0, 0) if "codebook" in properties else (lowest, lowest + 2**bits - 1)
    code_type = DataType.UINT4 if has_mins and bits <= 4 else DataType.INT8
    return Format(name, bits, code_type, Packing.NIBBLES, levels, DataType.FLOAT16, has_mins=has_mins, **properties)


_IQ4_CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
NVFP4 = replace(MXFP4, name="nvfp4", scale_type=DataType.FLOAT, step_type=DataType.FLOAT8E4M3FN, run=16, span=None)
FOREIGN_FORMATS = (
    _foreign("q4_1", 4, has_mins=True),
    _foreign("q5_0", 5),
    _foreign("q5_1", 5, has_mins=True),
    _foreign("q2_k", 2, has_mins=True, step_type=DataType.UINT4, run=16, span=256),
    _foreign("q3_k", 3, step_type=DataType.INT8, run=16, span=256),
    _foreign("q4_k", 4, has_mins=True, step_type=DataType.INT8, span=256),
    _foreign("q5_k", 5, has_mins=True, step_type=DataType.INT8, span=256),
    _foreign("q6_k", 6, step_type=DataType.INT8, run=16, span=256),
    _foreign("iq4_nl", 4, codebook=_IQ4_CODEBOOK),
    _foreign("iq4_xs", 4, codebook=_IQ4_CODEBOOK, step_type=DataType.INT8, span=256),
    NVFP4,
)
"""Each holds the values of the GGUF type that it is named after. No quantizer here writes them."""


def _rotated(name: str, bits: int, steps: tuple[int, ...] = ()) -> Format:
    lowest = -(2 ** (bits - 1)) if steps else -127
    highest = 2 ** (bits - 1) - 1
    assert len(steps) <= 16 and all(-128 <= step * code <= 127 for step in steps for code in (lowest, highest))
    code_type = DataType.INT4 if bits <= 4 else DataType.INT8
    return Format(name, bits, code_type, Packing.PLANES, (lowest, highest), DataType.FLOAT, steps=steps)


# The codes reach one level further down than up, so a step's sign chooses which side of a run gets that level.
ROTATED_INT3 = _rotated("int3", 3, (16, -16, 14, -14, 12, -12, 11, -11, 10, -10, 9, -8, 7, -6, 5, -3))
ROTATED_INT4 = _rotated("int4", 4, (16, -15, 14, -13, 12, -12, 11, -11, 10, -10, 9, -9, 8, -7, 5, -3))
ROTATED_INT5 = _rotated("int5", 5, (8, 7, -7, 6, -6, 5, -5, 4, -4, 3, -3, 2, -2, 1, -1))
ROTATED_INT6 = _rotated("int6", 6, (4, 3, 2, 1))
ROTATED_INT8 = _rotated("int8", 8)
ROTATED_FORMATS = (ROTATED_INT3, ROTATED_INT4, ROTATED_INT5, ROTATED_INT6, ROTATED_INT8)

_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
FORMATS = {x.name: x for x in (*_FLOATS, INT8_G32, INT4_G32, FP8, MXFP4, *FOREIGN_FORMATS, *ROTATED_FORMATS)}
"""The formats that a plan can hold. Of two with one code type, the first is what an unlabelled graph means."""

UNPACKED = Format("uint8", 8, DataType.UINT8, None, (0, 255), DataType.FLOAT, has_zeros=True)
"""Holds any integer weight from elsewhere exactly, in groups of any size. Lowering computes it into float32."""

NEAR_LOSSLESS = ROTATED_INT8
"""The format of a plan that only samples calibration text, and of the embedding and the head unless `AT_EDGE` says."""

AT_EDGE = {ROTATED_INT3: ROTATED_INT5, ROTATED_INT4: ROTATED_INT6, ROTATED_INT5: ROTATED_INT6}
"""The format of the embedding and the head under a `--quant`."""

SENSITIVE = {ROTATED_INT3: ROTATED_INT4, ROTATED_INT4: ROTATED_INT5, ROTATED_INT5: ROTATED_INT6}
"""The format of the few matrices that lose the most for their size, under a `--quant`."""


def find_format(name: str) -> Format:
    """Return the format that an option, a graph or a manifest names."""
    if name not in FORMATS:
        raise QuantizeError(f"There is no weight format '{name}'; this Precast has {', '.join(FORMATS)}")
    return FORMATS[name]


def format_of(code_type: DataType, scale_type: DataType | None = None) -> Format:
    """Return the format that codes, and any scales, of these ONNX types are in, where nothing names one."""
    for format in FORMATS.values():
        if format.code_type == code_type and scale_type in (None, format.scale_type) and not format.is_rotated:
            return format
    raise QuantizeError(f"No weight format has codes of type {code_type.name}")


def count_groups(inputs: int) -> int:
    """Return how many groups cover a row of `inputs` weights."""
    return math.ceil(inputs / GROUP)


FLOAT_TYPES = tuple(format.code_type for format in FORMATS.values() if not format.is_quantized)
