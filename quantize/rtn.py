"""Round a float matrix to int8, fp8 or int4 without calibration data."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from precast.quantize.formats import FP8, GROUP, QuantizeError, Weights, count_groups

Floats = NDArray[np.float32]
Rounded = tuple[Floats, Floats, Floats | None]  # codes [GROUP, groups], scales [groups], zeros [groups]

SLAB_WEIGHTS = 1 << 17  # rounded at a time: few enough to stay in cache, enough to hide NumPy's call overhead
SHRINKS = (1.04, 1.0, 0.96, 0.92, 0.88, 0.84)  # the share of a group's range that its 16 levels may span
SMALLEST_SCALE = 2.0**-24  # float16's least positive value
LARGEST_FP8 = 448
LARGEST_WEIGHT = 65504.0
CODE_DTYPES: dict[str, DTypeLike] = {"int8": np.int8, "fp8": FP8, "int4": np.uint8}


def round_matrix(matrix: NDArray[Any], format: str, workers: Executor) -> Weights:
    """Quantize `matrix`, of shape [outputs, inputs] and any float type."""
    outputs, inputs = matrix.shape
    groups = count_groups(inputs)
    round_groups, code_type = _ROUNDERS[format], CODE_DTYPES[format]
    codes = np.empty((outputs, inputs), code_type)
    scales = np.empty((outputs, groups), np.float16)
    zeros = np.empty((outputs, groups), np.uint8) if format == "int4" else None
    slab_rows = max(1, SLAB_WEIGHTS // inputs)

    def round_slab(start: int) -> None:
        rows = slice(start, start + slab_rows)
        slab = np.zeros((len(matrix[rows]), groups * GROUP), np.float32)
        slab[:, :inputs] = matrix[rows]
        require_roundable(slab)
        # One group to a column, so that every reduction and broadcast runs along whole vectors.
        slab_codes, slab_scales, slab_zeros = round_groups(np.ascontiguousarray(slab.reshape(-1, GROUP).T))
        codes[rows] = slab_codes.astype(code_type).T.reshape(len(slab), -1)[:, :inputs]
        scales[rows] = slab_scales.reshape(-1, groups)
        if zeros is not None and slab_zeros is not None:
            zeros[rows] = slab_zeros.reshape(-1, groups)

    list(workers.map(round_slab, range(0, outputs, slab_rows)))
    return Weights(codes, scales, zeros)


def require_roundable(values: Floats, name: str = "") -> None:
    """Refuse what no float16 scale could cover."""
    if not np.abs(values).max() <= LARGEST_WEIGHT:
        raise QuantizeError(f"{name} holds NaN, infinite or enormous values".lstrip())


def storable(scales: Floats) -> Floats:
    """The nearest positive float16 values."""
    return np.maximum(scales, SMALLEST_SCALE).astype(np.float16).astype(np.float32)


def _round_int8(groups: Floats) -> Rounded:
    scales = storable(np.abs(groups).max(axis=0) / 127)
    return np.rint(groups / scales).clip(-127, 127), scales, None


def _round_fp8(groups: Floats) -> Rounded:
    scales = storable(np.abs(groups).max(axis=0) / LARGEST_FP8)
    return (groups / scales).clip(-LARGEST_FP8, LARGEST_FP8), scales, None  # the cast to fp8 rounds


def _round_int4(groups: Floats) -> Rounded:
    """Try several grids on each group, refit each one's scale by least squares, and keep the closest."""
    low, high = np.minimum(groups.min(axis=0), 0), np.maximum(groups.max(axis=0), 0)
    best_fit = np.full_like(low, -1)
    best_scales, best_zeros = np.ones_like(low), np.zeros_like(low)
    steps, levels = np.empty_like(groups), np.empty_like(groups)
    for shrink in SHRINKS:
        scales = np.maximum((high - low) * (shrink / 15), SMALLEST_SCALE)
        np.rint(np.multiply(groups, 1 / scales, out=steps), out=steps)
        centred = np.floor(7.5 - (high + low) / (2 * scales))
        for zeros in (centred.clip(0, 15), (centred + 1).clip(0, 15)):
            np.minimum(np.maximum(steps, -zeros, out=levels), 15 - zeros, out=levels)
            overlap = np.einsum("ij,ij->j", levels, groups)
            refitted = overlap / np.maximum(np.einsum("ij,ij->j", levels, levels), 1)
            fit = refitted * overlap  # the squared error is the group's energy less this
            better = fit > best_fit
            best_fit = np.where(better, fit, best_fit)
            best_scales = np.where(better, refitted, best_scales)
            best_zeros = np.where(better, zeros, best_zeros)
    scales = storable(best_scales)
    return (np.rint(groups / scales) + best_zeros).clip(0, 15), scales, best_zeros


_ROUNDERS: dict[str, Callable[[Floats], Rounded]] = {"int8": _round_int8, "fp8": _round_fp8, "int4": _round_int4}
