"""Predict the KL divergence that an error in each weight adds, from one pass forward and one pass back.

A rotated format's error is close to white noise, in proportion to the smoothed weights. Noise of variance v in one
weight adds v * F / 2 to the divergence, where F is its Fisher information. That is the mean square of its gradient, if
the logits' gradient is random with the covariance of the model's own predictions. So one number for each matrix
predicts its loss at any width.
"""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import IO

import numpy as np
import onnx_ir as ir

from precast.quantize.backward import Backward
from precast.quantize.constants import initializer_of, read_constant
from precast.quantize.derivatives import random_signs
from precast.quantize.formats import FLOAT32
from precast.quantize.forward import Batch, Forward, Loader
from precast.quantize.graph import WeightSite
from precast.quantize.operators import Array
from precast.quantize.rotation import BLOCK
from precast.quantize.rtn import SLAB_WEIGHTS, Floats, Smoothing, smooth
from precast.quantize.stages import Stage, State
from precast.quantize.weight import Weight

WIDENED_WEIGHTS = 1 << 27  # a matrix up to this size is put in float32 once for all the sequences
BFLOAT16 = ir.DataType.BFLOAT16.numpy()


def measure_sensitivity(
    stages: Sequence[Stage],
    smoothing: Mapping[WeightSite, Smoothing],
    batches: Sequence[Batch],
    load: Loader,
    scratch: IO[bytes],
    on_stage: Callable[[], object],
) -> dict[WeightSite, float]:
    """Return each weight's divergence for a relative squared error of 1. Each batch is one sequence.

    What the pass back needs waits in the file `scratch`. `on_stage` is called twice for each stage but the last.
    """

    def load_widened(value: ir.Value, transposed: bool) -> Weight:
        weight = load(value, transposed)
        widens = transposed and math.prod(weight.shape) <= WIDENED_WEIGHTS
        return Weight.of(FLOAT32, weight.dequantize()) if widens else weight

    tape = _Tape(scratch)
    lengths = [batch.sequences[0].stop for batch in batches]
    for stage in stages[:-1]:
        batches = _record(stage, Forward(stage, load_widened, np.float32), batches, tape)
        on_stage()
    for batch in batches:
        tape.push(batch.state)

    fisher = _Fisher(smoothing)
    wanted = _depending_on_weights(stages, {site.initializer for site in smoothing})
    random = np.random.RandomState(0)
    gradients: list[State] = [{} for _ in batches]
    for stage in reversed(stages):
        backward = Backward(stage, load_widened, wanted, fisher.add_product)
        for own, tokens in zip(gradients, reversed(lengths), strict=True):
            with np.errstate(all="ignore"):
                values = backward.trace(tape.pop(), tokens)
                if stage is stages[-1]:
                    own[stage.kept[0]] = _logit_gradient(values[stage.kept[0]], random)
                backward.run_back(values, own, tokens)
                for constant in filter(own.__contains__, stage.constants):
                    fisher.add_constant(constant, own.pop(constant))
        del backward, values  # before the next stage's weights are read
        on_stage()
    # What is not a number comes from a damaged tensor, which is named when it is quantized or packed.
    return {site: total / 2 / sum(lengths) if math.isfinite(total) else 0 for site, total in fisher.totals.items()}


class _Tape:
    """A stack of states in a file, with their floats in bfloat16."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._entries: list[tuple[int, list[ir.Value]]] = []

    def push(self, state: State) -> None:
        self._entries.append((self._file.tell(), list(state)))
        pickle.dump([x.astype(BFLOAT16) if x.dtype == np.float32 else x for x in state.values()], self._file)

    def pop(self) -> State:
        offset, values = self._entries.pop()
        self._file.seek(offset)
        arrays = zip(values, pickle.load(self._file), strict=True)
        return {value: x.astype(np.float32) if x.dtype == BFLOAT16 else x for value, x in arrays}


def _record(stage: Stage, forward: Forward, batches: Sequence[Batch], tape: _Tape) -> list[Batch]:
    """Return the batches after a stage. Its inputs and its products, from which the rest is quick, go on the tape."""
    products = {node.outputs[0] for node in forward.weights}
    kept: State = {}

    def observe(value: ir.Value, _: int, array: Array) -> None:
        if value in products:
            kept[value] = array

    results = []
    for batch in batches:
        results.append(forward.run(batch, observe))
        tape.push({value: batch.state[value] for value in stage.inputs} | kept)
    return results


def _depending_on_weights(stages: Sequence[Stage], initializers: set[ir.Value]) -> set[ir.Value]:
    values = {x for stage in stages for x in stage.constants if initializer_of(x) in initializers}
    for node in (node for stage in stages for node in stage.nodes):
        if values.intersection(node.inputs):
            values.update(node.outputs)
    return values


def _logit_gradient(logits: Array, random: np.random.RandomState) -> Array:
    """Return random rows with the covariance diag(p) - p p', where p is the softmax of a row of logits."""
    p = np.exp(logits - logits.max(axis=-1, keepdims=True))
    p /= p.sum(axis=-1, keepdims=True)
    gradient: Array = np.sqrt(p) * random_signs(p.shape, random)
    gradient -= p * gradient.sum(axis=-1, keepdims=True)
    return gradient


class _Fisher:
    """Sums the squared gradient of each weight times the variance of its error, and never forms a product's."""

    def __init__(self, smoothing: Mapping[WeightSite, Smoothing]) -> None:
        self.totals = dict.fromkeys(smoothing, 0.0)
        self._smoothing = smoothing
        self._sites = {site.initializer: site for site in smoothing}
        self._deviations: dict[tuple[ir.Node, int], tuple[Floats, Floats]] = {}

    def add_product(self, node: ir.Node, expert: int, weight: Weight, x: Array, gradient: Array) -> None:
        """Add a matmul's or a lookup's share. Its tokens meet one error, so their gradients add before squaring."""
        looks_up = node.op_type == "Gather"
        constant = node.inputs[0 if looks_up else 1]
        if constant is None or (site := self._sites.get(initializer_of(constant))) is None:
            return
        smoothing = self._smoothing[site][expert % site.segments, None]
        gradient = gradient.reshape(-1, gradient.shape[-1])
        if looks_up:
            ids = x.ravel().clip(max=weight.shape[0] - 1)
            rows, columns = _deviations(weight.take_outputs(ids), smoothing)
            gradient = gradient * rows[:, None] * columns
            overlaps = np.equal.outer(ids, ids)
        else:
            if (node, expert) not in self._deviations:
                self._deviations[node, expert] = _deviations(weight, smoothing)
            rows, columns = self._deviations[node, expert]
            gradient = gradient * rows
            scaled = x.reshape(-1, x.shape[-1]) * columns
            overlaps = scaled @ scaled.T
        self.totals[site] += float((gradient @ gradient.T * overlaps).sum(dtype=np.float64))

    def add_constant(self, constant: ir.Value, gradient: Array) -> None:
        """Add the share of a weight that a node reads whole, as an `Einsum`'s is."""
        site = self._sites[initializer_of(constant)]
        deviations = np.outer(*_deviations(Weight.of(FLOAT32, site.read().astype(np.float32)), self._smoothing[site]))
        in_place = read_constant(constant, {site.initializer: site.as_stored(deviations)})
        self.totals[site] += float(np.square(gradient * in_place).sum(dtype=np.float64))


def _deviations(weight: Weight, smoothing: Smoothing) -> tuple[Floats, Floats]:
    """Return factors for the rows and the columns, whose product is the scale of a rotated weight's error."""
    outputs, inputs = weight.shape
    step = max(SLAB_WEIGHTS // inputs, 1)
    slabs = []
    for start in range(0, outputs, step):
        blocks = smooth(weight.take_outputs(slice(start, start + step)).dequantize(), smoothing)
        blocks = blocks.reshape(len(blocks), -1, BLOCK)
        slabs.append(np.einsum("ijk,ijk->ij", blocks, blocks))
    counts = np.minimum(inputs - np.arange(0, inputs, BLOCK), BLOCK).astype(np.float32)  # the last may be short
    squares = np.concatenate(slabs) / counts + np.float32(1e-30)  # [output, block]
    by_row = squares.mean(axis=1)
    by_block = (squares / by_row[:, None]).mean(axis=0)
    return np.sqrt(by_row), (np.sqrt(by_block).repeat(BLOCK) * smoothing[0])[:inputs]
