"""The weight layout of every target: panels of 32 outputs, each read from memory front to back.

Outputs lie along the lanes of a CPU's vector or a GPU's warp, so a product needs no sum across lanes and is added up
in one order whatever the vector width. Dot-product instructions take four bytes to a lane, hence the words below.

    float   codes  [panels, inputs, 32]
    int8    codes  [panels, groups, 8, 32] int32   a word is four consecutive inputs
            scales [panels, groups, 32] float16
    fp8     as int8
    int4    codes  [panels, groups, 4, 32] int32   four inputs in the low nibbles, the next four in the high
            scales [panels, groups, 32] float16
            zeros  [panels, groups / 2, 32] uint8  an even group in the low nibble, the next in the high

Short panels and groups are filled with zeros.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.quantize.formats import FLOAT_FORMATS, FP8, GROUP, Weights, count_groups
from precast.runtime.plan.manifest import PAGE_SIZE, TensorType
from precast.targets.ops import Cache, Matrix

PANEL = 32
WORDS_PER_GROUP = {"int8": GROUP // 4, "fp8": GROUP // 4, "int4": GROUP // 8}
WIDEST_VECTOR = 16
KEYS, VALUES = 0, 1


def round_up(value: int, multiple: int) -> int:
    """The least multiple that is not below `value`."""
    return -(-value // multiple) * multiple


def largest_divisor(number: int, at_most: int) -> int:
    """For cutting work into equal tiles. It is at least 1."""
    return max(divisor for divisor in range(1, max(at_most, 1) + 1) if number % divisor == 0)


def cached_offset(cache: Cache, kind: int, slot: Any, feature: Any) -> Any:
    """Where a feature lies among one head's keys or values in a page."""
    return feature * PAGE_SIZE + slot if kind == KEYS else slot * round_up(cache.head_dim, WIDEST_VECTOR) + feature


def scale_offset(cache: Cache, slot: Any) -> Any:
    """Where the bytes of a slot's scale start, in an int8 cache."""
    return PAGE_SIZE * round_up(cache.head_dim, WIDEST_VECTOR) + 4 * slot


def count_panels(outputs: int) -> int:
    """How many panels hold `outputs` rows of a matrix."""
    return -(-outputs // PANEL)


class PanelLayout:
    """The layout above, and its inverse."""

    name = "panels"
    version = 1

    def matrix_tensors(self, matrix: Matrix) -> list[TensorType]:
        panels, groups = count_panels(matrix.outputs), count_groups(matrix.inputs)
        if matrix.format in FLOAT_FORMATS:
            # bfloat16 travels as its bits, so that the runtime needs no type that NumPy lacks.
            dtype = "uint16" if matrix.format == "bfloat16" else matrix.format
            return [TensorType((panels, matrix.inputs, PANEL), dtype)]
        scales = TensorType((panels, groups, PANEL), "float16")
        tensors = [TensorType((panels, groups, WORDS_PER_GROUP[matrix.format], PANEL), "int32"), scales]
        if matrix.format == "int4":
            tensors.append(TensorType((panels, round_up(groups, 2) // 2, PANEL), "uint8"))
        return tensors

    def pack(self, matrix: Matrix, weights: Weights) -> list[NDArray[Any]]:
        by_output = [weights.codes]
        if weights.scales is not None:
            by_output = [_pad(weights.codes, 1, GROUP), weights.scales]
        if weights.zeros is not None:
            by_output[0] = _join_nibbles(by_output[0], run=4)
            by_output.append(_join_nibbles(_pad(weights.zeros, 1, 2), run=1))
        return [
            _to_panels(np.ascontiguousarray(array).view(tensor.dtype)).reshape(tensor.shape)
            for array, tensor in zip(by_output, self.matrix_tensors(matrix), strict=True)
        ]

    def unpack(self, matrix: Matrix, tensors: list[NDArray[Any]]) -> Weights:
        codes, *rest = (_from_panels(tensor)[: matrix.outputs] for tensor in tensors)
        if matrix.format in FLOAT_FORMATS:
            return Weights(codes.view(FLOAT_FORMATS[matrix.format]))
        if matrix.format != "int4":
            return Weights(codes.view(FP8 if matrix.format == "fp8" else np.int8)[:, : matrix.inputs], rest[0])
        scales, zeros = rest
        codes = _split_nibbles(codes.view(np.uint8), run=4)
        return Weights(codes[:, : matrix.inputs], scales, _split_nibbles(zeros, run=1)[:, : scales.shape[1]])

    def page(self, cache: Cache) -> TensorType:
        """[head, keys or values, ...]: keys as [feature, slot] and values as [slot, feature].

        In an int8 cache, each is followed by the bytes of a float32 scale for each slot.
        """
        size = PAGE_SIZE * (round_up(cache.head_dim, WIDEST_VECTOR) + (4 if cache.dtype == "int8" else 0))
        return TensorType((cache.heads, 2, size), cache.dtype)


def _pad(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    missing = -array.shape[axis] % multiple
    return np.pad(array, [(0, missing if i == axis else 0) for i in range(2)]) if missing else array


def _to_panels(array: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(_pad(array, 0, PANEL).reshape(-1, PANEL, array.shape[1]).transpose(0, 2, 1))


def _from_panels(tensor: NDArray[Any]) -> NDArray[Any]:
    by_output = tensor.reshape(len(tensor), -1, PANEL).transpose(0, 2, 1)
    return np.ascontiguousarray(by_output).reshape(len(tensor) * PANEL, -1)


def _join_nibbles(codes: NDArray[np.uint8], run: int) -> NDArray[np.uint8]:
    """Put each `run` codes in low nibbles and the next `run` in the high nibbles of the same bytes."""
    runs = np.ascontiguousarray(codes).view(f"u{run}")
    joined: NDArray[np.uint8] = (runs[:, 0::2] | runs[:, 1::2] << 4).view(np.uint8)
    return joined


def _split_nibbles(joined: NDArray[np.uint8], run: int) -> NDArray[np.uint8]:
    runs = joined.reshape(len(joined), -1, 1, run)
    return np.concatenate([runs & 15, runs >> 4], axis=2).reshape(len(joined), -1).astype(np.uint8)
