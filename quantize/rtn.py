"""Round-to-nearest (RTN) quantization, which fits the weights to no text.

The result is the same to the bit on any machine. Every sum is of whole numbers that its type holds exactly, so the
order that BLAS or NumPy adds them in changes nothing, and IEEE 754 fixes the rest.
"""

import functools
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.quantize.formats import GROUP, STEP_GROUP, Format, QuantizeError, count_groups
from precast.quantize.rotation import rotate
from precast.quantize.weight import Weight, concatenate

Floats = NDArray[np.float32]
Smoothing = NDArray[np.float16]
"""A rotated weight's smoothing scales: a row, of whole blocks, for each segment."""

SLAB_WEIGHTS = 1 << 17  # quantized at a time: few enough to stay in cache, enough to hide NumPy's call overhead
SMALLEST_SCALE = 2.0**-24  # float16's least positive value
SMALLEST_PEAK = np.float32(1e-25)  # what a row of zeros is taken to reach
LARGEST_WEIGHT = 65504.0
EXACT_PEAK = np.float32(2**17)  # a row is rounded to whole numbers up to this, which `rotate` adds exactly
SUBLEVELS = 8  # of each level of an int8, in the table of errors
ZERO_ENTRY = 128 * SUBLEVELS
LARGEST_ERROR = 0xFFFF // STEP_GROUP  # so that a run's sum fits 16 bits


def quantize_rtn(matrix: NDArray[Any], format: Format, smoothing: Smoothing | None, workers: Executor) -> Weight:
    """Quantize `matrix`, of shape [outputs, inputs] and any float type. Only a rotated format takes `smoothing`."""
    count = max(1, SLAB_WEIGHTS // matrix.shape[1])

    def quantize_slab(start: int) -> Weight:
        slab = matrix[start : start + count].astype(np.float32)
        require_quantizable(slab)
        return _quantize_groups(slab, format) if smoothing is None else _quantize_rotated(slab, format, smoothing)

    return concatenate(list(workers.map(quantize_slab, range(0, len(matrix), count))), axis=0)


def require_quantizable(values: Floats, name: str = "") -> None:
    """Refuse values that no float16 scale could cover."""
    if not np.abs(values).max() <= LARGEST_WEIGHT:
        raise QuantizeError(f"{name} holds NaN, infinite or enormous values".lstrip())


def group_scales(groups: Floats, format: Format) -> Floats:
    """Return the scale that puts the largest magnitude of each column at the top level, as the format stores it."""
    assert format.scale_type is not None
    scales: Floats = np.maximum(np.abs(groups).max(axis=0) / format.levels[1], SMALLEST_SCALE)
    return scales.astype(format.scale_type.numpy()).astype(np.float32)


def row_scales(rows: Floats, format: Format) -> Floats:
    """Return the scale that puts the largest magnitude of each rotated row at the furthest that the format reaches.

    Searching four scales for each row lowers the squared error by only 1.5%, in more than twice the time.
    """
    scales: Floats = _peaks(rows) / np.float32(-format.levels[0] * max(format.steps, default=1))
    return scales


def smooth(matrix: Floats, smoothing: Smoothing) -> Floats:
    """Return each segment of each row as a row of whole blocks, divided by its smoothing scales."""
    segments, filled = smoothing.shape
    values = np.zeros((len(matrix), segments, filled), np.float32)
    values[:, :, : matrix.shape[1] // segments] = matrix.reshape(len(matrix), segments, -1)
    values /= smoothing.astype(np.float32)
    return values.reshape(-1, filled)


def round_runs(runs: Floats, format: Format) -> NDArray[np.int8]:
    """Turn rotated runs, in units of their row's scale, into their codes in place. Return the step of each."""
    steps = _best_steps(runs, format) if format.steps else np.ones(len(runs), np.int8)
    runs /= steps.astype(np.float32)[:, None]
    np.rint(runs, out=runs).clip(*format.levels, out=runs)
    return steps


def _quantize_groups(matrix: Floats, format: Format) -> Weight:
    """Quantize to float codes, which the cast to their type rounds, with a scale for each group."""
    assert format.scale_type is not None and not format.is_integer
    outputs, inputs = matrix.shape
    filled = np.pad(matrix, [(0, 0), (0, count_groups(inputs) * GROUP - inputs)])
    groups = np.ascontiguousarray(filled.reshape(-1, GROUP).T)  # so that each reduction runs along whole vectors
    scales = group_scales(groups, format)
    codes = (groups / scales).clip(*format.levels).astype(format.code_dtype).T.reshape(outputs, -1)
    return Weight.of(format, codes[:, :inputs], scales.astype(format.scale_type.numpy()).reshape(outputs, -1))


def _quantize_rotated(matrix: Floats, format: Format, smoothing: Smoothing) -> Weight:
    values = smooth(matrix, smoothing)
    units = _peaks(values) / EXACT_PEAK
    values /= units[:, None]
    values = rotate(np.rint(values, out=values))
    codes = values / row_scales(values, format)[:, None]
    runs = codes.reshape(-1, STEP_GROUP)
    steps = round_runs(runs, format)
    integers = (runs * steps.astype(np.float32)[:, None]).reshape(codes.shape)
    overlap, energy = (np.einsum("ij,ij->i", integers, x, dtype=np.float64) for x in (values, integers))
    scales = (overlap / np.maximum(energy, 1) * units).astype(np.float32)  # by least squares
    parts = [codes.astype(np.int8), scales, *([steps] if format.steps else [])]
    by_output = [part.reshape(len(matrix), -1) for part in parts]
    return Weight.of(format, *by_output, smoothing.reshape(1, -1), inputs=matrix.shape[1])


def _peaks(rows: Floats) -> Floats:
    peaks: Floats = np.maximum(np.abs(rows).max(axis=1), SMALLEST_PEAK)
    return peaks


def _best_steps(runs: Floats, format: Format) -> NDArray[Any]:
    """Return the step that leaves each run the least squared error. One lookup gives a weight's error under all."""
    entries = (runs.T * np.float32(SUBLEVELS) + np.float32(ZERO_ENTRY + 0.5)).astype(np.intp, order="C")
    errors = _error_table(format).take(entries, axis=0, mode="clip").sum(axis=0, dtype=np.uint16)  # [run, step]
    steps: NDArray[np.int8] = np.array(format.steps, np.int8)[errors.argmin(axis=1)]
    return steps


@functools.cache
def _error_table(format: Format) -> NDArray[np.uint16]:
    """Return the squared error of each value under each step, which is capped where no such step could be the best."""
    values = np.arange(-ZERO_ENTRY, ZERO_ENTRY + 1)[:, None] / SUBLEVELS
    steps = np.array(format.steps)
    errors = (values - np.rint(values / steps).clip(*format.levels) * steps) / (2 * max(format.steps))
    table: NDArray[np.uint16] = np.rint(np.minimum(errors * errors, 1) * LARGEST_ERROR).astype(np.uint16)
    return table
