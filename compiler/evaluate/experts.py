"""Run an MoE block in ONNX Runtime an expert at a time, each on the tokens whose weight for it is not zero.

The block is found by its wiring, and computes what its nodes do:

    down = MatMul(Reshape(Mul(Reshape(features), routing)), matrix)

`features` is an element-wise function of matmuls and constants, so each expert's share of it needs only its share of
those. No matrix is ever in float32 whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from precast.compiler.graph.fold import constant_shape, evaluate, is_constant
from precast.compiler.graph.weights import WeightInitializers, find_matrix
from precast.compiler.lower.matching import Matcher, MismatchError, made_by, numbers, require
from precast.quantize.formats import GROUP
from precast.quantize.session import InputType, Session
from precast.quantize.stages import Stage, State
from precast.quantize.weight import Weight

ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Sigmoid", "Tanh", "Relu", "Gelu")
DOWN, WEIGHTS, RESULT = "expert/down", "expert/weights", "expert/result"  # names in one expert's session


@dataclass(frozen=True)
class ExpertBlock:
    """The nodes from an MoE's gates and ups to its downs."""

    nodes: frozenset[ir.Node]
    down: ir.Node
    features: ir.Value
    routing: ir.Value  # [batch, tokens, experts, 1]
    num_experts: int
    matrices: dict[ir.Node, WeightInitializers]


def find_block(down: ir.Node) -> ExpertBlock | None:
    """Return the block that ends in this node, or None if it ends none."""
    try:
        return _match(down)
    except MismatchError:
        return None


def _match(down: ir.Node) -> ExpertBlock:
    matcher = Matcher()
    flat, _ = matcher.inputs(down.outputs[0], "MatMul")
    weighted, flat_shape = matcher.inputs(flat, "Reshape")
    by_expert, routing = matcher.inputs(weighted, "Mul")
    features, shape = matcher.inputs(by_expert, "Reshape")
    require(len(sizes := [int(size) for size in numbers(shape)]) == 4 and min(sizes[2:]) > 0)
    num_experts, size = sizes[2:]
    width = num_experts * size
    require(sizes[:2] == [0, 0] and numbers(flat_shape) == [0, 0, width] and size % GROUP == 0)
    require(numbers(Matcher().inputs(routing, "Reshape")[1]) == [0, 0, num_experts, 1])
    pending = [features]
    while pending:
        value = pending.pop()
        node = value.producer()
        if is_constant(value):
            require(constant_shape(value) in ((), (width,)))
        elif made_by(value, "MatMul"):
            matrix = matcher.inputs(value, "MatMul")[1]
            require(is_constant(matrix) and constant_shape(matrix)[1:] == (width,))
        elif node is None or node.domain or node.op_type not in ELEMENTWISE:
            raise MismatchError
        elif node not in matcher.nodes:
            matcher.nodes.add(node)
            pending += filter(None, node.inputs)
    matcher.require_private(down)
    matmuls = [node for node in matcher.nodes if node.op_type == "MatMul"]
    matrices = {node: found for node in matmuls if (found := find_matrix(node.inputs[1], transposed=True))}
    require(len(matrices) == len(matmuls) > 1)
    return ExpertBlock(frozenset(matcher.nodes), down, features, routing, num_experts, matrices)


class ExpertRunner:
    """Runs a stage that is one `ExpertBlock`."""

    def __init__(self, stage: Stage, block: ExpertBlock, threads: int) -> None:
        self._stage = stage
        self._block = block
        own = stage.nodes[: stage.nodes.index(block.features.producer()) + 1]  # the rest weight and project these
        self._sources = {x for node in own if node.op_type == "MatMul" and (x := node.inputs[0])}
        read = {x for node in own if node.op_type != "MatMul" for x in node.inputs if x is not None}
        self._vectors = {str(x.name): evaluate(x) for x in read if is_constant(x)}
        self._matrices = {_matrix_name(node): x.load() for node, x in block.matrices.items() if node is not block.down}
        self._downs = block.matrices[block.down].load()
        nodes = [
            _multiply(str(x.name), _matrix_name(node), str(node.outputs[0].name))
            if node.op_type == "MatMul" and (x := node.inputs[0])
            else ir.serde.serialize_node(node)
            for node in own
        ]
        nodes.append(onnx.helper.make_node("Mul", [str(block.features.name), WEIGHTS], [f"{WEIGHTS}/applied"]))
        nodes.append(_multiply(f"{WEIGHTS}/applied", DOWN, RESULT))
        names = [*(str(x.name) for x in self._sources), *self._vectors, *self._matrices, DOWN, WEIGHTS]
        types: dict[str, InputType] = dict.fromkeys(names, (np.dtype(np.float32), None))
        self._session = Session(nodes, types, [RESULT], {"": stage.opsets[""]}, threads)

    def run(self, states: Sequence[State]) -> list[State]:
        """Return each state after the stage. The sequences go together, so that an expert is widened once."""
        block = self._block

        def joined(value: ir.Value) -> np.ndarray:
            return np.concatenate([state[value][0] for state in states])

        routing = joined(block.routing)  # [token, expert, 1]
        sources = {str(x.name): joined(x) for x in self._sources}
        total = np.zeros((len(routing), self._downs.shape[0]), np.float32)
        for expert in np.flatnonzero(routing.any(axis=0)).tolist():
            tokens = np.flatnonzero(routing[:, expert])
            feeds = {name: rows[tokens] for name, rows in sources.items()} | {WEIGHTS: routing[tokens, expert]}
            for name, x in self._vectors.items():
                feeds[name] = x.reshape(block.num_experts, -1)[expert] if x.ndim else x
            feeds |= {name: self._share(weight, expert, axis=0) for name, weight in self._matrices.items()}
            feeds[DOWN] = self._share(self._downs, expert, axis=1)
            total[tokens] += self._session.run(feeds)[0]
        results = np.split(total, np.cumsum([state[block.routing].shape[1] for state in states])[:-1])
        return [self._stage.keep(state, [result[None]]) for state, result in zip(states, results, strict=True)]

    def _share(self, weight: Weight, expert: int, axis: int) -> np.ndarray:
        """Return an expert's outputs (axis 0) or inputs (axis 1) of a matrix, in float32."""
        count = self._block.num_experts
        shares = [(x, x.shape[axis] // count) for x in weight.arrays()]
        parts = [x[(slice(None),) * axis + (slice(expert * size, (expert + 1) * size),)] for x, size in shares]
        return Weight.of(weight.format, *parts).dequantize()


def _matrix_name(node: ir.Node) -> str:
    return f"{node.outputs[0].name}/matrix"


def _multiply(rows: str, matrix: str, result: str) -> onnx.NodeProto:
    return onnx.helper.make_node("Gemm", [rows, matrix], [result], transB=1)
