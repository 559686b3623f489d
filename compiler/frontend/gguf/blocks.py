"""Where ggml's block types keep each part of a `Weight`. A function takes [blocks, bytes], and gives a row a block."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL, Q4_K
from numpy.typing import NDArray

from precast.targets.layout.arrays import translate

Bytes = NDArray[np.uint8]
Part = Callable[[Bytes], NDArray[Any]]

_IQ4_CODES = np.resize(np.array(IQ4_NL.kvalues, np.int8), 256)


def fields(start: int, end: int, bits: int, stride: int) -> Part:
    """Split a range of bytes into fields. Each `stride` bytes give all their lowest fields, and then their next."""

    def read(blocks: Bytes) -> Bytes:
        octets = np.ascontiguousarray(blocks[:, start:end])
        strides = [(octets >> shift & (1 << bits) - 1).view(f"V{stride}") for shift in range(0, 8, bits)]
        return np.stack(strides, axis=2).view(np.uint8).reshape(len(blocks), -1)

    return read


def _stored(start: int, end: int, dtype: type) -> Part:
    return lambda blocks: np.ascontiguousarray(blocks[:, start:end]).view(dtype)


def _half(start: int) -> Part:
    return _stored(start, start + 2, np.float16)


def _negated(part: Part) -> Part:
    return lambda blocks: -part(blocks)


def _joined(low: Part, high: Part, low_bits: int, offset: int = 0) -> Part:
    """Put the fields of `high` above those of `low`, and subtract `offset`."""
    return lambda blocks: (low(blocks) | high(blocks) << low_bits).view(np.int8) - np.int8(offset)


def _iq4(start: int, end: int) -> Part:
    return lambda blocks: translate(fields(start, end, 4, 16)(blocks), _IQ4_CODES).view(np.int8)


def _six_bit_steps(which: int) -> Part:
    return lambda blocks: Q4_K.get_scale_min(np.ascontiguousarray(blocks[:, 4:16]))[which].view(np.int8)


_Q4_K_LEVELS = {"scales": _half(0), "steps": _six_bit_steps(0), "mins": _half(2), "min_steps": _six_bit_steps(1)}
_Q4_1_LEVELS = {"scales": _half(0), "mins": _negated(_half(2))}  # these types add their mins

PARTS: dict[Type, dict[str, Part]] = {
    Type.Q4_0: {"codes": fields(2, 18, 4, 16), "scales": _half(0)},
    Type.Q8_0: {"codes": _stored(2, 34, np.int8), "scales": _half(0)},
    Type.Q4_1: {"codes": fields(4, 20, 4, 16), **_Q4_1_LEVELS},
    Type.Q5_0: {"codes": _joined(fields(6, 22, 4, 16), fields(2, 6, 1, 1), 4, 16), "scales": _half(0)},
    Type.Q5_1: {"codes": _joined(fields(8, 24, 4, 16), fields(4, 8, 1, 1), 4), **_Q4_1_LEVELS},
    Type.Q2_K: {
        "codes": fields(16, 80, 2, 32),
        "scales": _half(80),
        "steps": lambda blocks: blocks[:, :16] & 15,
        "mins": _half(82),
        "min_steps": lambda blocks: blocks[:, :16] >> 4,
    },
    Type.Q3_K: {
        "codes": _joined(fields(32, 96, 2, 32), fields(0, 32, 1, 32), 2, 4),
        "scales": _half(108),
        "steps": _joined(fields(96, 104, 4, 8), fields(104, 108, 2, 4), 4, 32),
    },
    Type.Q4_K: {"codes": fields(16, 144, 4, 32), **_Q4_K_LEVELS},
    Type.Q5_K: {"codes": _joined(fields(48, 176, 4, 32), fields(16, 48, 1, 32), 4), **_Q4_K_LEVELS},
    Type.Q6_K: {
        "codes": _joined(fields(0, 128, 4, 64), fields(128, 192, 2, 32), 4, 32),
        "scales": _half(208),
        "steps": _stored(192, 208, np.int8),
    },
    Type.IQ4_NL: {"codes": _iq4(2, 18), "scales": _half(0)},
    Type.IQ4_XS: {
        "codes": _iq4(8, 136),
        "scales": _half(0),
        "steps": _joined(fields(4, 8, 4, 1), fields(2, 4, 2, 1), 4, 32),
    },
}
"""The types with float16 scales. The 4-bit floats are read like a checkpoint's."""
