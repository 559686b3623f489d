"""Round-to-nearest (RTN) quantization, which needs no calibration data."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.quantize.formats import GROUP, Format, QuantizeError, count_groups
from precast.quantize.weight import Weight

Floats = NDArray[np.float32]

SLAB_WEIGHTS = 1 << 17  # quantized at a time: few enough to stay in cache, enough to hide NumPy's call overhead
CLIP_RATIOS = (1.04, 1.0, 0.96, 0.92, 0.88, 0.84)  # the share of a group's range that an asymmetric grid may span
SMALLEST_SCALE = 2.0**-24  # float16's least positive value
LARGEST_WEIGHT = 65504.0


def quantize_rtn(matrix: NDArray[Any], format: Format, workers: Executor) -> Weight:
    """Quantize `matrix`, of shape [outputs, inputs] and any float type."""
    outputs, inputs = matrix.shape
    groups = count_groups(inputs)
    quantize_groups = _quantize_asymmetric if format.has_zeros else _quantize_symmetric
    codes = np.empty((outputs, inputs), format.code_dtype)
    by_group = empty_scales_and_zeros(format, (outputs, groups))
    slab_rows = max(1, SLAB_WEIGHTS // inputs)

    def quantize_slab(start: int) -> None:
        rows = slice(start, start + slab_rows)
        slab = np.zeros((len(matrix[rows]), groups * GROUP), np.float32)
        slab[:, :inputs] = matrix[rows]
        require_quantizable(slab)
        # One group to a column, so that every reduction and broadcast runs along whole vectors.
        slab_codes, *slab_by_group = quantize_groups(np.ascontiguousarray(slab.reshape(-1, GROUP).T), format)
        codes[rows] = slab_codes.astype(codes.dtype).T.reshape(len(slab), -1)[:, :inputs]
        for whole, part in zip(by_group, slab_by_group, strict=True):
            whole[rows] = part.reshape(-1, groups)

    list(workers.map(quantize_slab, range(0, outputs, slab_rows)))
    return Weight.of(format, codes, *by_group)


def empty_scales_and_zeros(format: Format, shape: tuple[int, int]) -> list[NDArray[Any]]:
    """Allocate the scales, and the zero points if the format has them."""
    assert format.scale_type is not None, "a float format is not quantized to"
    scales = np.empty(shape, format.scale_type.numpy())
    return [scales, np.empty(shape, np.uint8)] if format.has_zeros else [scales]


def require_quantizable(values: Floats, name: str = "") -> None:
    """Refuse values that no float16 scale could cover."""
    if not np.abs(values).max() <= LARGEST_WEIGHT:
        raise QuantizeError(f"{name} holds NaN, infinite or enormous values".lstrip())


def round_scales(scales: Floats, format: Format) -> Floats:
    """Return the nearest positive scales that the format can store."""
    assert format.scale_type is not None
    return np.maximum(scales, SMALLEST_SCALE).astype(format.scale_type.numpy()).astype(np.float32)


def _quantize_symmetric(groups: Floats, format: Format) -> tuple[Floats, ...]:
    """Return codes [GROUP, groups] and scales [groups], with each group's largest magnitude at the top level."""
    lowest, highest = format.levels
    scales = round_scales(np.abs(groups).max(axis=0) / highest, format)
    steps = groups / scales
    # Float codes are rounded by the cast to their type.
    return (np.rint(steps) if format.is_integer else steps).clip(lowest, highest), scales


def _quantize_asymmetric(groups: Floats, format: Format) -> tuple[Floats, ...]:
    """Return codes, scales and zero points: the closest of several grids, each with a least-squares scale."""
    top = format.levels[1]
    low = np.minimum(groups.min(axis=0), 0)
    high = np.maximum(groups.max(axis=0), 0)
    best_fit = np.full_like(low, -1)
    best_scales = np.ones_like(low)
    best_zeros = np.zeros_like(low)
    steps = np.empty_like(groups)
    levels = np.empty_like(groups)
    for ratio in CLIP_RATIOS:
        scales = np.maximum((high - low) * (ratio / top), SMALLEST_SCALE)
        np.rint(np.multiply(groups, 1 / scales, out=steps), out=steps)
        centred = np.floor(top / 2 - (high + low) / (2 * scales))
        for zeros in (centred.clip(0, top), (centred + 1).clip(0, top)):
            np.minimum(np.maximum(steps, -zeros, out=levels), top - zeros, out=levels)
            overlap = np.einsum("ij,ij->j", levels, groups)
            refitted = overlap / np.maximum(np.einsum("ij,ij->j", levels, levels), 1)
            fit = refitted * overlap  # the squared error is the group's energy less this
            better = fit > best_fit
            best_fit = np.where(better, fit, best_fit)
            best_scales = np.where(better, refitted, best_scales)
            best_zeros = np.where(better, zeros, best_zeros)
    scales = round_scales(best_scales, format)
    return (np.rint(groups / scales) + best_zeros).clip(0, top), scales, best_zeros
