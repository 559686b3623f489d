"""Smoothing scales, as in AWQ and SmoothQuant: shrink the busiest inputs, and scale their weights up to match.

Rotation spreads a block's error evenly over its inputs. So the error in an output is the product of two sums, of
(weight / scale)² and of (input * scale)², which is least where scale⁴ = weight² / input².

Plans must be the same on every machine, and sums in floating point are not. So the text goes through the model in
float64, and each scale is rounded to a grid that is some 10¹⁴ times coarser than the differences between machines.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.quantize.forward import Batch, Loader, observe_values
from precast.quantize.graph import WeightSite
from precast.quantize.rotation import BLOCK, count_blocks
from precast.quantize.rtn import SLAB_WEIGHTS, Smoothing
from precast.quantize.stages import Stage

Doubles = NDArray[np.float64]

WEIGHT_POWER = 0.25
INPUT_POWER = 0.3  # above the quarter, since the tokens that matter most have the largest outliers
GPTQ_INPUT_POWER = 0.17  # GPTQ itself moves error to the quiet inputs, without making the weights uneven
OUTLIER_ACTIVITY = 1024.0  # times the median; what is beyond it keeps `INPUT_POWER`, for the sake of int8 activations
OUTLIER_NORM = 32.0  # times the median; a sequence's first token can be a thousand times larger, and would decide all
FLOOR = 0.05  # of the median, which each input is taken to have on top of its own
PRIOR_TOKENS = 16  # that are taken to be at the median in every input, which matters for an expert that met few
OCTAVES = 6  # the furthest that a scale lies from 1
GRID = np.array([1024, 1117, 1218, 1328, 1448, 1579, 1722, 1878]) / 1024  # eighths of an octave, exact in float16


def share_inputs(sites: Iterable[WeightSite]) -> list[list[WeightSite]]:
    """Group the weights that multiply one input, and so have the same smoothing scales."""
    groups: dict[object, list[WeightSite]] = defaultdict(list)
    for site in sites:
        groups[site.input or site.initializer].append(site)
    return list(groups.values())


def measure_smoothing(
    stages: Sequence[Stage],
    groups: Sequence[Sequence[WeightSite]],
    batch: Batch,
    load: Loader,
    on_stage: Callable[[], object],
    *,
    for_gptq: bool = False,
) -> list[Doubles]:
    """Return the base-2 logarithm of each group's scales, as [segments, inputs of one]."""
    by_input = {first.input: first for first, *_ in groups if first.input}
    activities = {x: np.ones((site.segments, site.shape[1] // site.segments)) for x, site in by_input.items()}

    def observe(value: ir.Value, segment: int, array: NDArray[Any]) -> None:
        if value in activities:
            activities[value][segment] = _activity(array.reshape(-1, array.shape[-1]))

    observe_values(stages, activities, batch, load, np.float64, observe, on_stage)
    with np.errstate(all="ignore"):
        return [
            _balance(activities[x], group, for_gptq) if (x := group[0].input) else np.zeros((1, group[0].shape[1]))
            for group in groups
        ]


def round_smoothing(logarithms: Doubles) -> Smoothing:
    """Return the scales on their grid, filled to whole blocks. Their signs make the Hadamard transform a random one."""
    filled = np.pad(logarithms, [(0, 0), (0, count_blocks(logarithms.shape[1]) * BLOCK - logarithms.shape[1])])
    octaves, places = np.divmod(np.rint(filled.clip(-OCTAVES, OCTAVES) * len(GRID)).astype(np.int32), len(GRID))
    signs = np.random.RandomState(0).choice([-1, 1], filled.shape[1])  # NumPy never changes this generator
    scales: Smoothing = (np.ldexp(GRID[places], octaves) * signs).astype(np.float16)
    return scales


def token_weights(rows: NDArray[Any], medians: float) -> NDArray[Any]:
    """Return a column of factors, which bring each outlier's norm down to that many medians."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + 1e-20
    weights: NDArray[Any] = np.minimum(1, medians * np.median(norms) / norms)
    return weights


def _activity(rows: Doubles) -> Doubles:
    squares = np.square(rows * token_weights(rows, OUTLIER_NORM)).mean(axis=0)
    return _with_floor(squares, FLOOR + PRIOR_TOKENS / len(rows))


def _with_floor(squares: Doubles, share: float) -> Doubles:
    typical = np.median(squares, axis=-1, keepdims=True) + 1e-3 * squares.mean(axis=-1, keepdims=True)
    floored: Doubles = squares + share * typical + 1e-30
    return floored


def _balance(activity: Doubles, sites: Sequence[WeightSite], for_gptq: bool) -> Doubles:
    sizes = np.zeros_like(activity)
    for site in sites:
        matrix = site.read()
        step = max(SLAB_WEIGHTS // matrix.shape[1], 1)
        for start in range(0, len(matrix), step):
            squares = np.square(matrix[start : start + step].astype(np.float32), dtype=np.float64)
            by_segment = squares.reshape(-1, *activity.shape).swapaxes(0, 1)  # [segment, output, input]
            shares = 1 / (by_segment.sum(axis=2) + 1e-60)  # each output has a scale of its own
            sizes += (shares[:, None] @ by_segment)[:, 0]
    logarithms = WEIGHT_POWER * np.log2(_with_floor(sizes, 1e-3)) - INPUT_POWER * np.log2(activity)
    if for_gptq:
        ordinary = np.minimum(activity, OUTLIER_ACTIVITY * np.median(activity, axis=1, keepdims=True))
        logarithms += (INPUT_POWER - GPTQ_INPUT_POWER) * np.log2(ordinary)
    # What is not a number comes from a damaged tensor, which is named when it is quantized or packed.
    centred: Doubles = np.nan_to_num(logarithms - logarithms.mean(axis=1, keepdims=True), posinf=0, neginf=0)
    return centred
