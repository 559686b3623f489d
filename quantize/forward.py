"""Run a graph in NumPy a stage at a time, to see what its matrices are multiplied by.

Unlike ONNX Runtime, this can work in float64. A matrix is widened a slab at a time, a table gives only the rows that
are looked up, and an expert meets only the tokens that are routed to it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.quantize.constants import constant_shape, is_constant, read_constant
from precast.quantize.experts import ExpertBlock, find_experts
from precast.quantize.formats import FLOAT32
from precast.quantize.operators import Array, run_operator
from precast.quantize.session import StageError
from precast.quantize.stages import Stage, State, first_state, split_stages
from precast.quantize.weight import Weight

SLAB_WEIGHTS = 1 << 20

Loader = Callable[[ir.Value, bool], Weight]
"""Reads a constant with two axes as a weight, given whether the constant is [inputs, outputs]."""

Observer = Callable[[ir.Value, int, Array], None]
"""Is shown a value as it is computed. What an MoE's downs take comes by expert, with the expert's number."""


@dataclass(frozen=True)
class Batch:
    """Sequences that lie end to end. Each value is [1, tokens, ...]."""

    sequences: tuple[slice, ...]
    state: State

    @classmethod
    def of(cls, graph: ir.Graph, sequences: Sequence[Sequence[int]]) -> "Batch":
        """Return what the first stage takes for these token ids."""
        states = [first_state(graph, tokens) for tokens in sequences]
        bounds = pairwise(accumulate(map(len, sequences), initial=0))
        joined = {value: np.concatenate([state[value] for state in states], axis=1) for value in states[0]}
        return cls(tuple(slice(*own) for own in bounds), joined)


def split_at_matrices(graph: ir.Graph) -> list[Stage]:
    """Return stages that each start at the matmuls of one input, or are one `ExpertBlock`, or follow one."""
    return split_stages(graph, _group)


def _group(nodes: Sequence[ir.Node]) -> list[list[ir.Node]]:
    blocks = {node: block for node in nodes if (block := find_experts(node))}
    inside = {node for block in blocks.values() for node in block.nodes}
    groups: list[list[ir.Node]] = [[]]
    shared_input = None
    for node in nodes:
        if node in blocks:
            groups += [list(blocks[node].nodes), []]
            shared_input = None
        elif node not in inside:
            if node.op_type == "MatMul" and node.inputs[0] is not shared_input:
                shared_input = node.inputs[0]
                groups.append([])
            groups[-1].append(node)
    return list(filter(None, groups))


class Forward:
    """One stage, with its weights in memory in their own formats. `replaced` has others for some nodes to use."""

    def __init__(
        self, stage: Stage, load: Loader, dtype: type, replaced: Mapping[ir.Node, Weight] | None = None
    ) -> None:
        self._stage = stage
        self._dtype = dtype
        self.block = find_experts(stage.nodes[-1])
        self.weights = dict(replaced or {})
        self._constants: State = {}
        for node in stage.nodes:
            for number, value in enumerate(node.inputs):
                if value is None or value not in stage.constants:
                    continue
                if not _reads_weight(node, number):
                    array = read_constant(value, {})
                    self._constants[value] = array if array.dtype.kind in "iub" else array.astype(dtype)
                elif node not in self.weights:
                    self.weights[node] = load(value, node.op_type == "MatMul")

    def run(self, batch: Batch, observe: Observer = lambda *_: None) -> Batch:
        """Return the batch after the stage. Values that overflow are left for the caller to find."""
        values = self._constants | batch.state
        with np.errstate(all="ignore"):
            if self.block:
                values[self.block.down.outputs[0]] = self._run_experts(self.block, values, observe)
            else:
                for node in self._stage.nodes:
                    for value, array in self._run_node(node, values, batch.sequences).items():
                        values[value] = array
                        observe(value, 0, array)
        return Batch(batch.sequences, {value: values[value] for value in self._stage.kept})

    def expert_features(self, expert: int, rows: Array, routing: Array) -> Array:
        """Return what an expert's down takes, given its tokens' inputs and their weights for it as a column."""
        assert self.block is not None
        share = self.block.share(expert)
        values = {x: array[share] if array.ndim else array for x, array in self._constants.items()}
        with np.errstate(all="ignore"):
            for node in self.block.hidden:
                if node in self.weights:
                    values[node.outputs[0]] = self._multiply(rows, self.weights[node].take_outputs(share))
                else:
                    values |= self._run_node(node, values, ())
            features: Array = values[self.block.features] * routing
        return features

    def _run_experts(self, block: ExpertBlock, values: State, observe: Observer) -> Array:
        rows = values[block.input][0]
        downs = self._expert_downs(block)
        total: Array = np.zeros((len(rows), downs.shape[0]), self._dtype)
        for expert, tokens, routing in routed_tokens(values[block.routing][0]):
            features = self.expert_features(expert, rows[tokens], routing)
            observe(block.combining[-2].outputs[0], expert, features)
            total[tokens] += self._multiply(features, downs.take_segment(expert, block.num_experts))
        return total[None]

    def _expert_downs(self, block: ExpertBlock) -> Weight:
        """Return the down projections in a format that can be cut between experts."""
        downs = self.weights[block.down]
        if any(array.shape[1] % block.num_experts for array in downs.arrays()):
            return Weight.of(FLOAT32, downs.dequantize())
        return downs

    def _run_node(self, node: ir.Node, values: State, sequences: Sequence[slice]) -> State:
        inputs: list[Any] = [None if value is None else values.get(value) for value in node.inputs]
        try:
            if (weight := self.weights.get(node)) is None:
                results = run_operator(node, inputs, sequences, self._dtype)
            elif node.op_type == "MatMul":
                results = [self._multiply(inputs[0], weight)]
            else:  # some models have no embedding for some of their added tokens
                results = [self._widen(weight.take_outputs(inputs[1][0].clip(max=weight.shape[0] - 1)))[None]]
        except Exception as error:  # each operator raises what NumPy does
            raise StageError(f"{node.op_type} node '{node.name}': {error}", runner="NumPy") from error
        return {value: array for value, array in zip(node.outputs, results, strict=False) if array is not None}

    def _multiply(self, x: Array, weight: Weight) -> Array:
        outputs, inputs = weight.shape
        rows = x.reshape(-1, x.shape[-1])
        result: Array = np.empty((len(rows), outputs), self._dtype)
        step = max(SLAB_WEIGHTS // inputs, 256)
        for slab in (slice(start, start + step) for start in range(0, outputs, step)):
            np.matmul(rows, self._widen(weight.take_outputs(slab)).T, out=result[:, slab])
        return result.reshape(*x.shape[:-1], outputs)

    def _widen(self, weight: Weight) -> Array:
        values = weight.codes() if weight.format == FLOAT32 else weight.dequantize()
        return values.astype(self._dtype, copy=False)


def observe_values(
    stages: Sequence[Stage],
    values: Iterable[ir.Value],
    batch: Batch,
    load: Loader,
    dtype: type,
    observe: Observer,
    on_stage: Callable[[], object],
) -> None:
    """Run as many stages as it takes to compute `values`. `on_stage` is called for the others too."""
    makers = {value.producer() for value in values}
    needed = max((i + 1 for i, stage in enumerate(stages) if makers.intersection(stage.nodes)), default=0)
    for i, stage in enumerate(stages):
        if i < needed:
            batch = Forward(stage, load, dtype).run(batch, observe)
        on_stage()


def routed_tokens(routing: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield each expert that has tokens, their indices, and their weights. `routing` is [tokens, experts, 1]."""
    for expert in np.flatnonzero(routing.any(axis=0)).tolist():
        tokens = np.flatnonzero(routing[:, expert])
        yield expert, tokens, routing[tokens, expert]


def _reads_weight(node: ir.Node, number: int) -> bool:
    """Whether an input is a matrix that the node multiplies by, or a table that it looks ids up in."""
    value = node.inputs[number]
    looks_up = (node.op_type, number) == ("Gather", 0) and node.attributes.get_int("axis", 0) == 0
    is_matrix = value is not None and is_constant(value) and len(constant_shape(value)) == 2
    return is_matrix and (looks_up or (node.op_type, number) == ("MatMul", 1))
