"""GPTQ: quantize a matrix an input at a time, and let the inputs that remain make up for each one's error.

With the Hessian H = R Rᵀ and R upper triangular, the error of the outputs is ‖(W - Q) R‖², whose j-th term involves
only the first j inputs. Act-order moves whole runs of inputs, the most active first, so that the kernels need no
`g_idx` and each run can try every step and keep the one that leaves the least error. For a rotated format, the inputs
are the smoothed and rotated ones. Arrays here are [inputs, outputs].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from precast.quantize.formats import GROUP, STEP_GROUP, Format
from precast.quantize.rotation import rotate
from precast.quantize.rtn import Floats, Smoothing, group_scales, row_scales, smooth
from precast.quantize.weight import Weight

SLAB_OUTPUTS = 512  # quantized at a time, so that a run under all its steps stays in cache
OUTLIER_NORM = 4.0  # times the median; a sequence's first token can be a thousand times larger, and would decide all
SINK_SHARE = 0.25  # of a sequence's length is what its first token counts for, since all the others attend to it


def sink_weights(sequences: Sequence[slice]) -> Floats:
    """Return a column of factors for the tokens of a Hessian, which give each attention sink its share."""
    weights = np.ones((sequences[-1].stop, 1), np.float32)
    for own in sequences:
        weights[own.start] = max(SINK_SHARE * (own.stop - own.start), 1) ** 0.5
    return weights


@dataclass(frozen=True)
class FactoredHessian:
    """The Cholesky factor of a Hessian, in act-order. Matrices that share an input share one."""

    smoothing: Smoothing | None  # one row, if the factor is for a rotated format
    runs: list[NDArray[np.intp]]  # the inputs of each run, all in the order that they are quantized
    shares: Floats  # [i, j]: how much of the i-th input's error the j-th takes up
    costs: Floats  # [j]: the cost of a unit of squared error that the j-th input is left with

    @classmethod
    def of(cls, hessian: Floats, smoothing: Smoothing | None) -> "FactoredHessian":
        """Factor the Hessian of the plain inputs, which must be positive definite."""
        size = GROUP
        if smoothing is not None:
            hessian = _rotate_hessian(hessian, smoothing)
            size = STEP_GROUP
        activity = hessian.diagonal()
        runs = [x + np.argsort(-activity[x : x + size], kind="stable") for x in range(0, len(activity), size)]
        runs.sort(key=lambda run: -activity[run].mean())
        backwards = np.concatenate(runs)[::-1]
        root = np.linalg.cholesky(hessian[backwards][:, backwards])[::-1, ::-1]
        costs = root.diagonal() ** 2
        shares = (root / root.diagonal()).astype(np.float32)
        return cls(smoothing, runs, shares, (costs / costs.mean()).astype(np.float32))


def _rotate_hessian(hessian: Floats, smoothing: Smoothing) -> Floats:
    scales = smoothing[0].astype(np.float32)
    filled = np.pad(hessian, (0, len(scales) - len(hessian))) * scales * scales[:, None]
    rotated: Floats = rotate(np.ascontiguousarray(rotate(filled).T))
    # The inputs that fill a block are always zero, and float32 loses the quietest of a block beside the busiest.
    rotated[np.diag_indices(len(rotated))] *= 1.001
    return rotated


def quantize_gptq(matrix: Floats, format: Format, hessian: FactoredHessian) -> Weight:
    """Quantize `matrix`, which alone here is [outputs, inputs]."""
    assert format.scale_type is not None
    if hessian.smoothing is None:
        columns = np.ascontiguousarray(matrix.T)
        codes, scales = _quantize(columns, format, hessian, lambda run: group_scales(run, format)[None])
        return Weight.of(format, codes, scales.astype(format.scale_type.numpy()))
    rows = rotate(smooth(matrix, hessian.smoothing))
    scales = row_scales(rows, format)[:, None]
    choices = np.array(format.steps or [1], np.float32)[:, None]
    columns = np.ascontiguousarray((rows / scales).T)
    codes, steps = _quantize(columns, format, hessian, lambda run: choices.repeat(run.shape[1], axis=1))
    parts = [codes, scales, *([steps.astype(np.int8)] if format.steps else []), hessian.smoothing]
    return Weight.of(format, *parts, inputs=matrix.shape[1])


def _quantize(
    matrix: Floats, format: Format, hessian: FactoredHessian, grids: Callable[[Floats], Floats]
) -> tuple[NDArray[np.generic], Floats]:
    """Return the codes and each run's spacing, by output. `grids` gives the spacings to try, as [grids, outputs]."""
    outputs = matrix.shape[1]
    codes = np.empty(matrix.shape, format.code_dtype)
    spacings = np.empty((len(hessian.runs), outputs), np.float32)
    places = {start: place for place, start in enumerate(sorted(run.min() for run in hessian.runs))}
    errors = np.empty_like(matrix)
    done = 0
    for run in hessian.runs:
        own = slice(done, done + len(run))
        shares = hessian.shares[own, own]
        passed_on = (hessian.shares[:done, own] @ np.linalg.inv(shares)).astype(np.float32)
        target = matrix[run] + passed_on.T @ errors[:done]
        for start in range(0, outputs, SLAB_OUTPUTS):
            slab = slice(start, start + SLAB_OUTPUTS)
            levels, spacing = _quantize_run(target[:, slab], grids(target[:, slab]), format, shares, hessian.costs[own])
            codes[run, slab] = levels
            spacings[places[run.min()], slab] = spacing
            errors[own, slab] = matrix[run, slab] - levels * spacing
        done = own.stop
    return np.ascontiguousarray(codes.T), np.ascontiguousarray(spacings.T)


def _quantize_run(
    target: Floats, grids: Floats, format: Format, shares: Floats, costs: Floats
) -> tuple[Floats, Floats]:
    """Return each output's codes and spacing, on its best grid."""
    size, outputs = target.shape
    lowest, highest = format.levels
    exact = (target[:, None] / grids).reshape(size, -1)
    levels = np.empty_like(exact)
    residuals = np.empty_like(exact)
    errors = np.empty_like(exact)
    taken = np.ascontiguousarray(shares.T)
    is_integer = format.is_integer
    for j, (level, residual) in enumerate(zip(levels, residuals, strict=True)):
        np.add(exact[j], taken[j, :j] @ errors[:j], out=residual)
        residual.clip(lowest, highest, out=level)
        if is_integer:
            np.rint(level, out=level)
        else:
            level[:] = level.astype(format.code_dtype)
        residual -= level
        np.subtract(exact[j], level, out=errors[j])
    losses = (costs @ np.square(residuals, out=residuals)).reshape(grids.shape) * grids**2
    best = losses.argmin(axis=0) * outputs + np.arange(outputs)
    return levels[:, best], grids.ravel()[best]
