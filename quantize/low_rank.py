"""GPTQ with a Hessian that is a diagonal plus a low rank, which takes a short text and little more time than RTN.

A few directions hold much of a matrix's input, on any text. With them as the rows of U, the Hessian is D + UᵀU, and
rotation leaves the diagonal D within blocks. So all that a row must remember of earlier blocks' errors is their product
with U. Each run of inputs is moved to make up for the errors before it, and is then rounded as RTN does.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.quantize.formats import STEP_GROUP, Format
from precast.quantize.forward import Batch, Loader, observe_values
from precast.quantize.gptq import OUTLIER_NORM, sink_weights
from precast.quantize.graph import WeightSite
from precast.quantize.rotation import BLOCK, rotate
from precast.quantize.rtn import Floats, Smoothing, require_quantizable, round_runs, row_scales, smooth
from precast.quantize.smoothing import token_weights
from precast.quantize.stages import Stage
from precast.quantize.weight import Weight, concatenate

LowRankHessian = NDArray[np.float16]
"""The root of D for the smoothed inputs, and below it the rows of U for the smoothed and rotated ones."""

RANK = 192
DAMPING = 1.7  # D is worth this many tokens for each input
FLOOR = 0.4  # of the mean activity, which each input is taken to have on top of its own
SLAB_OUTPUTS = 1024  # quantized at a time, so that a block of them stays in cache


@dataclass(frozen=True)
class _Block:
    number: int
    directions: Floats  # its columns of U
    shares: Floats  # [input, direction]: how much of the drift along a direction each of its inputs takes up
    passed_on: list[Floats]  # for each run, [later input, own input]: how much of an error a later input takes up


def measure_hessians(
    stages: Sequence[Stage],
    smoothing: Mapping[WeightSite, Smoothing],
    batch: Batch,
    load: Loader,
    on_stage: Callable[[], object],
) -> dict[WeightSite, LowRankHessian]:
    """Return the Hessian of each matrix that has one input. Experts' down projections meet too few tokens."""
    inputs = {site: x for site in smoothing if site.has_one_input and site.segments == 1 and (x := site.input)}
    scales = {x: smoothing[site] for site, x in inputs.items()}
    sinks = sink_weights(batch.sequences)
    found: dict[ir.Value, LowRankHessian] = {}

    def observe(value: ir.Value, _: int, array: NDArray[Any]) -> None:
        # What is not a number comes from a damaged tensor, which is named when it is quantized or packed.
        if value in scales and array.shape[:-1] == (1, len(sinks)) and np.isfinite(array).all():
            found[value] = estimate_hessian(array[0], scales[value], sinks)

    observe_values(stages, scales, batch, load, np.float32, observe, on_stage)
    return {site: found[x] for site, x in inputs.items() if x in found}


def estimate_hessian(rows: Floats, smoothing: Smoothing, sinks: Floats) -> LowRankHessian:
    """Return the Hessian of these plain inputs: their activities, and the `RANK` directions that hold the most."""
    x = np.pad(rows.astype(np.float64), [(0, 0), (0, smoothing.shape[1] - rows.shape[1])]) * smoothing
    x *= token_weights(x, OUTLIER_NORM)
    x /= np.sqrt(np.square(x).sum(axis=1).mean()) + 1e-30
    activities = np.square(x).mean(axis=0) * x.shape[1]
    x = rotate(x * sinks)
    _, mixes = np.linalg.eigh(x @ x.T)
    diagonal = DAMPING * (activities + FLOOR)
    hessian: LowRankHessian = np.vstack([np.sqrt(diagonal), mixes[:, -RANK:].T @ x]).astype(np.float16)
    return hessian


def quantize_low_rank(
    matrix: NDArray[Any], format: Format, smoothing: Smoothing, hessian: LowRankHessian, workers: Executor
) -> Weight:
    """Quantize `matrix`, of shape [outputs, inputs] and any float type, to a rotated format."""
    blocks = _order_blocks(hessian)

    def quantize_slab(start: int) -> Weight:
        slab = matrix[start : start + SLAB_OUTPUTS].astype(np.float32)
        require_quantizable(slab)
        rows = rotate(smooth(slab, smoothing))
        scales = row_scales(rows, format)[:, None]
        codes = np.empty((len(rows), len(blocks), BLOCK), np.int8)
        steps = np.empty((len(rows), len(blocks), BLOCK // STEP_GROUP), np.int8)
        drift = np.zeros((len(hessian) - 1, len(rows)), np.float32)  # the errors so far, along each direction
        for block in blocks:
            exact = np.ascontiguousarray((rows.reshape(codes.shape)[:, block.number] / scales).T)  # [input, output]
            target = exact + block.shares @ drift
            for number, passed_on in enumerate(block.passed_on):
                own = slice(number * STEP_GROUP, (number + 1) * STEP_GROUP)
                levels = target[own].copy()
                steps[:, block.number, number] = chosen = round_runs(levels.T, format)
                codes[:, block.number, own] = levels.T
                levels *= chosen
                target[own.stop :] += passed_on @ (target[own] - levels)
                exact[own] -= levels
            drift += block.directions @ exact
        parts: list[NDArray[Any]] = [codes.reshape(rows.shape), scales]
        parts += [steps.reshape(len(rows), -1)] if format.steps else []
        return Weight.of(format, *parts, smoothing, inputs=matrix.shape[1])

    return concatenate(list(workers.map(quantize_slab, range(0, len(matrix), SLAB_OUTPUTS))), axis=0)


def _order_blocks(hessian: LowRankHessian) -> list[_Block]:
    """Return the blocks with the most active first. Each is eliminated in turn, from the last to be quantized."""
    by_block = np.split(hessian.astype(np.float64), hessian.shape[1] // BLOCK, axis=1)
    costs = np.eye(len(hessian) - 1)  # of a drift, once the blocks that follow have made up for what they can
    backwards = []
    for number, columns in sorted(enumerate(by_block), key=lambda block: np.square(block[1]).sum()):
        root, directions = rotate(np.diag(columns[0])), columns[1:]
        product = directions.T @ costs
        own = root.T @ root + product @ directions
        shares = np.linalg.solve(own, product)
        costs -= product.T @ shares
        ends = range(STEP_GROUP, BLOCK + 1, STEP_GROUP)
        passed_on = [np.linalg.solve(own[x:, x:], own[x:, x - STEP_GROUP : x]).astype(np.float32) for x in ends]
        backwards.append(_Block(number, directions.astype(np.float32), shares.astype(np.float32), passed_on))
    return backwards[::-1]
