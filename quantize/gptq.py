"""Round a matrix so that each input's error is made up for by the inputs still to be rounded, as GPTQ does.

With the inputs' second moments H = R Rᵀ and R upper triangular, the error of the outputs is ‖(W - Q) R‖², whose j-th
term involves only the first j inputs. Groups are taken whole, the most active first, so that each can be rounded on
several grids and keep the one that leaves the least of that error. Arrays here are [inputs, outputs].
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from precast.quantize.formats import FP8, GROUP, Weights, count_groups
from precast.quantize.rtn import CODE_DTYPES, LARGEST_FP8, Floats, storable

SPANS = np.linspace(0.86, 1.09, 16, dtype=np.float32)[:, None]  # shares of a group's range that int4's levels may span
SLAB_OUTPUTS = 512  # rounded at a time, so that a group on all its grids stays in cache


@dataclass(frozen=True)
class Feedback:
    """How errors pass between the inputs of the matrices that share them."""

    groups: list[NDArray[np.intp]]  # the inputs of each group, all in the order of rounding
    shares: Floats  # [i, j]: how much of the i-th input's error the j-th takes up
    costs: Floats  # of a unit of squared error that the j-th is left with

    @classmethod
    def of(cls, moments: Floats) -> "Feedback":
        """From H, which must be positive definite."""
        activity = moments.diagonal()
        groups = [x + np.argsort(-activity[x : x + GROUP], kind="stable") for x in range(0, len(activity), GROUP)]
        groups.sort(key=lambda group: -activity[group].mean())
        backwards = np.concatenate(groups)[::-1]
        root = np.linalg.cholesky(moments[backwards][:, backwards])[::-1, ::-1]
        costs = root.diagonal() ** 2
        return cls(groups, (root / root.diagonal()).astype(np.float32), (costs / costs.mean()).astype(np.float32))


def round_with_feedback(matrix: Floats, format: str, feedback: Feedback) -> Weights:
    """Quantize `matrix`, of shape [inputs, outputs]."""
    inputs, outputs = matrix.shape
    codes = np.empty((inputs, outputs), CODE_DTYPES[format])
    scales, zeros = (np.empty((count_groups(inputs), outputs), kind) for kind in (np.float16, np.uint8))
    errors, done = np.empty((inputs, outputs), np.float32), 0
    for group in feedback.groups:
        own, number = slice(done, done + len(group)), group[0] // GROUP
        shares = feedback.shares[own, own]
        passed_on = (feedback.shares[:done, own] @ np.linalg.inv(shares)).astype(np.float32)
        wanted = matrix[group] + passed_on.T @ errors[:done]
        for start in range(0, outputs, SLAB_OUTPUTS):
            slab = slice(start, start + SLAB_OUTPUTS)
            levels, scale, zero = _round_group(wanted[:, slab], format, shares, feedback.costs[own])
            codes[group, slab], scales[number, slab], zeros[number, slab] = levels + zero, scale, zero
            errors[own, slab] = matrix[group, slab] - levels * scale
        done = own.stop
    by_output = [np.ascontiguousarray(array.T) for array in (codes, scales, zeros)]
    return Weights(*by_output[: 3 if format == "int4" else 2])


def _round_group(wanted: Floats, format: str, shares: Floats, costs: Floats) -> tuple[Floats, Floats, Floats]:
    """Each output's levels (codes less the zero point), scale and zero point."""
    size, outputs = wanted.shape
    scales, zeros, lowest, highest = _grids(wanted, format)  # [grids, outputs]
    steps = (wanted[:, None] / scales).reshape(size, -1)
    levels, misses, errors = (np.empty_like(steps) for _ in range(3))
    lowest, highest, taken = lowest.ravel(), highest.ravel(), np.ascontiguousarray(shares.T)
    for j, (level, miss) in enumerate(zip(levels, misses, strict=True)):
        np.add(steps[j], taken[j, :j] @ errors[:j], out=miss)
        np.minimum(np.maximum(miss, lowest, out=level), highest, out=level)
        if format == "fp8":
            level[:] = level.astype(FP8)
        else:
            np.rint(level, out=level)
        miss -= level
        np.subtract(steps[j], level, out=errors[j])
    losses = (costs @ np.square(misses, out=misses)).reshape(scales.shape) * scales**2
    best = losses.argmin(axis=0) * outputs + np.arange(outputs)
    return levels[:, best], scales.ravel()[best], zeros.ravel()[best]


def _grids(wanted: Floats, format: str) -> tuple[Floats, Floats, Floats, Floats]:
    """Scales and zero points to try, with the lowest and highest level of each."""
    if format == "int4":
        low, high = np.minimum(wanted.min(axis=0), 0), np.maximum(wanted.max(axis=0), 0)
        scales = storable((high - low) / 15 * SPANS)
        zeros = np.rint(7.5 - (high + low) / (2 * scales)).clip(0, 15)
        return scales, zeros, -zeros, 15 - zeros
    largest = np.full((1, wanted.shape[1]), LARGEST_FP8 if format == "fp8" else 127, np.float32)
    return storable(np.abs(wanted).max(axis=0) / largest), np.zeros_like(largest), -largest, largest
