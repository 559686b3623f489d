"""GPTQ: quantize a matrix an input at a time, and let the inputs that remain make up for each one's error.

With the Hessian H = R Rᵀ and R upper triangular, the error of the outputs is ‖(W - Q) R‖², whose j-th term involves
only the first j inputs. Act-order moves whole groups, the most active first, so that the kernels need no `g_idx` and
each group can try several grids and keep the one that leaves the least error. Arrays here are [inputs, outputs].
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from precast.quantize.formats import GROUP, Format, count_groups
from precast.quantize.rtn import Floats, empty_scales_and_zeros, round_scales
from precast.quantize.weight import Weight

CLIP_RATIOS = np.linspace(0.86, 1.09, 16, dtype=np.float32)[:, None]  # the shares of a group's range that grids span
SLAB_OUTPUTS = 512  # quantized at a time, so that a group on all its grids stays in cache


@dataclass(frozen=True)
class FactoredHessian:
    """The Cholesky factor of a Hessian, in act-order. Matrices that share an input share one."""

    groups: list[NDArray[np.intp]]  # the inputs of each group, all in the order that they are quantized
    shares: Floats  # [i, j]: how much of the i-th input's error the j-th takes up
    costs: Floats  # [j]: the cost of a unit of squared error that the j-th input is left with

    @classmethod
    def of(cls, hessian: Floats) -> "FactoredHessian":
        """Factor a Hessian, which must be positive definite."""
        activity = hessian.diagonal()
        groups = [x + np.argsort(-activity[x : x + GROUP], kind="stable") for x in range(0, len(activity), GROUP)]
        groups.sort(key=lambda group: -activity[group].mean())
        backwards = np.concatenate(groups)[::-1]
        root = np.linalg.cholesky(hessian[backwards][:, backwards])[::-1, ::-1]
        costs = root.diagonal() ** 2
        return cls(groups, (root / root.diagonal()).astype(np.float32), (costs / costs.mean()).astype(np.float32))


def quantize_gptq(matrix: Floats, format: Format, hessian: FactoredHessian) -> Weight:
    """Quantize `matrix`, of shape [inputs, outputs]."""
    inputs, outputs = matrix.shape
    codes = np.empty((inputs, outputs), format.code_dtype)
    by_group = empty_scales_and_zeros(format, (count_groups(inputs), outputs))
    errors = np.empty((inputs, outputs), np.float32)
    done = 0
    for group in hessian.groups:
        own = slice(done, done + len(group))
        shares = hessian.shares[own, own]
        passed_on = (hessian.shares[:done, own] @ np.linalg.inv(shares)).astype(np.float32)
        target = matrix[group] + passed_on.T @ errors[:done]
        for start in range(0, outputs, SLAB_OUTPUTS):
            slab = slice(start, start + SLAB_OUTPUTS)
            levels, scales, zeros = _quantize_group(target[:, slab], format, shares, hessian.costs[own])
            codes[group, slab] = levels + zeros
            for whole, part in zip(by_group, (scales, zeros), strict=False):
                whole[group[0] // GROUP, slab] = part
            errors[own, slab] = matrix[group, slab] - levels * scales
        done = own.stop
    return Weight.of(format, *(np.ascontiguousarray(array.T) for array in (codes, *by_group)))


def _quantize_group(target: Floats, format: Format, shares: Floats, costs: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each output's levels (codes less the zero point), scale and zero point, on its best grid."""
    size, outputs = target.shape
    scales, zeros = _grids(target, format)  # [grids, outputs]
    lowest, highest = ((level - zeros).ravel() for level in format.levels)
    steps = (target[:, None] / scales).reshape(size, -1)
    levels = np.empty_like(steps)
    residuals = np.empty_like(steps)
    errors = np.empty_like(steps)
    taken = np.ascontiguousarray(shares.T)
    is_integer = format.is_integer
    for j, (level, residual) in enumerate(zip(levels, residuals, strict=True)):
        np.add(steps[j], taken[j, :j] @ errors[:j], out=residual)
        np.minimum(np.maximum(residual, lowest, out=level), highest, out=level)
        if is_integer:
            np.rint(level, out=level)
        else:
            level[:] = level.astype(format.code_dtype)
        residual -= level
        np.subtract(steps[j], level, out=errors[j])
    losses = (costs @ np.square(residuals, out=residuals)).reshape(scales.shape) * scales**2
    best = losses.argmin(axis=0) * outputs + np.arange(outputs)
    return levels[:, best], scales.ravel()[best], zeros.ravel()[best]


def _grids(target: Floats, format: Format) -> tuple[Floats, Floats]:
    """Return the scales and zero points to try. A symmetric format has only one grid."""
    top = format.levels[1]
    if not format.has_zeros:
        scales = round_scales(np.abs(target).max(axis=0, keepdims=True) / top, format)
        return scales, np.zeros_like(scales)
    low = np.minimum(target.min(axis=0), 0)
    high = np.maximum(target.max(axis=0), 0)
    scales = round_scales((high - low) / top * CLIP_RATIOS, format)
    return scales, np.rint(top / 2 - (high + low) / (2 * scales)).clip(0, top)
