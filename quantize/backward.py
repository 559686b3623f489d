"""Carry a gradient back through a stage, in NumPy, for one sequence at a time."""

from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from precast.quantize.derivatives import Call, input_gradients
from precast.quantize.experts import ExpertBlock
from precast.quantize.forward import SLAB_WEIGHTS, Forward, Loader, routed_tokens
from precast.quantize.operators import Array
from precast.quantize.stages import Stage, State
from precast.quantize.weight import Weight

Observer = Callable[[ir.Node, int, Weight, Array, Array], None]
"""Is shown a node that reads a weight, the expert's number, its weight, its other input, and its output's gradient."""


class Backward(Forward):
    """A stage that also runs in reverse. Only the values in `wanted` get gradients, and an MoE's routing gets none."""

    def __init__(self, stage: Stage, load: Loader, wanted: Container[ir.Value], observe: Observer) -> None:
        super().__init__(stage, load, np.float32)
        self._wanted = wanted
        self._observe = observe

    def trace(self, known: State, tokens: int) -> State:
        """Return all that `run_back` reads, given the state before the stage and any results that were kept."""
        return known if self.block else self._trace(self._stage.nodes, self.weights, self._constants | known, tokens)

    def run_back(self, values: State, gradients: State, tokens: int) -> None:
        """Turn the gradients of the state after the stage into those of the state before it, and of its constants."""
        if self.block is None:
            self._run_back(self._stage.nodes, self.weights, values, gradients, tokens)
        elif (gradient := gradients.pop(self.block.down.outputs[0], None)) is not None:
            _accumulate(gradients, self.block.input, self._experts_back(self.block, values, gradient[0])[None])

    def _trace(self, nodes: Sequence[ir.Node], weights: Mapping[ir.Node, Weight], values: State, tokens: int) -> State:
        for node in nodes:
            if node.outputs[0] in values:
                continue
            if node in weights and node.op_type == "MatMul" and (source := node.inputs[0]):
                values[node.outputs[0]] = self._multiply(values[source], weights[node])
            else:
                values |= self._run_node(node, values, [slice(0, tokens)])
        return values

    def _run_back(
        self,
        nodes: Sequence[ir.Node],
        weights: Mapping[ir.Node, Weight],
        values: State,
        gradients: State,
        tokens: int,
        expert: int = 0,
    ) -> None:
        for node in reversed(nodes):
            own = [gradients.pop(value, None) for value in node.outputs]
            if all(gradient is None for gradient in own):
                continue
            inputs, outputs = ([x and values.get(x) for x in side] for side in (node.inputs, node.outputs))
            call = Call(node, inputs, outputs, own, tokens)
            sources = {
                number: x
                for number, x in enumerate(node.inputs)
                if x is not None and x in self._wanted and x in values and values[x].dtype.kind == "f"
            }
            if node in weights:
                self._observe(node, expert, weights[node], call.inputs[node.op_type == "Gather"], call.gradient)
                results = [self._multiply_back(call.gradient, weights[node]) for _ in sources]
            else:
                results = input_gradients(call, list(sources))
            for source, gradient in zip(sources.values(), results, strict=True):
                _accumulate(gradients, source, gradient)

    def _experts_back(self, block: ExpertBlock, state: State, gradient: Array) -> Array:
        rows = state[block.input][0]
        downs = self._expert_downs(block)
        total: Array = np.zeros_like(rows)
        for expert, tokens, routing in routed_tokens(state[block.routing][0]):
            share = block.share(expert)
            weights = {node: self.weights[node].take_outputs(share) for node in block.matmuls}
            values = {x: array[share] if array.ndim else array for x, array in self._constants.items()}
            values = self._trace(block.hidden, weights, values | {block.input: rows[tokens]}, len(tokens))
            down = downs.take_segment(expert, block.num_experts)
            self._observe(block.down, expert, down, values[block.features] * routing, gradient[tokens])
            gradients = {block.features: self._multiply_back(gradient[tokens], down) * routing}
            self._run_back(block.hidden, weights, values, gradients, len(tokens), expert)
            total[tokens] += gradients.get(block.input, 0)
        return total

    def _multiply_back(self, gradient: Array, weight: Weight) -> Array:
        outputs, inputs = weight.shape
        total: Array = np.zeros((*gradient.shape[:-1], inputs), np.float32)
        step = max(SLAB_WEIGHTS // inputs, 1024)
        for slab in (slice(start, start + step) for start in range(0, outputs, step)):
            total += gradient[..., slab] @ self._widen(weight.take_outputs(slab))
        return total


def _accumulate(gradients: State, value: ir.Value, gradient: Array) -> None:
    gradients[value] = gradients[value] + gradient if value in gradients else gradient
