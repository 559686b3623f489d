"""Run an MoE block in ONNX Runtime an expert at a time, each on the tokens whose weight for it is not zero.

No matrix is ever in float32 whole.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from precast.compiler.graph.fold import evaluate
from precast.compiler.graph.weights import find_matrix
from precast.quantize.constants import is_constant
from precast.quantize.experts import ExpertBlock, find_experts
from precast.quantize.session import InputType, Session
from precast.quantize.stages import Stage, State
from precast.quantize.weight import Weight

DOWN, WEIGHTS, RESULT = "expert/down", "expert/weights", "expert/result"  # names in one expert's session


def find_block(down: ir.Node) -> ExpertBlock | None:
    """Return the block that ends in this node, or None if it ends none or its matrices cannot be read by expert."""
    if (block := find_experts(down)) is None:
        return None
    *hidden, last = (find_matrix(node.inputs[1], transposed=True) for node in (*block.matmuls, down))
    return block if all(hidden) and last and (not last.smoothing or last.segments == block.num_experts) else None


class ExpertRunner:
    """Runs a stage that is one `ExpertBlock`."""

    def __init__(self, stage: Stage, block: ExpertBlock, threads: int) -> None:
        self._stage = stage
        self._block = block
        own = block.hidden
        read = {x for node in own if node.op_type != "MatMul" for x in node.inputs if x is not None}
        self._vectors = {str(x.name): evaluate(x) for x in read if is_constant(x)}
        self._matrices = {_matrix_name(node): _load(node) for node in block.matmuls}
        self._downs = _load(block.down)
        nodes = [
            _multiply(str(x.name), _matrix_name(node), str(node.outputs[0].name))
            if node.op_type == "MatMul" and (x := node.inputs[0])
            else ir.serde.serialize_node(node)
            for node in own
        ]
        nodes.append(onnx.helper.make_node("Mul", [str(block.features.name), WEIGHTS], [f"{WEIGHTS}/applied"]))
        nodes.append(_multiply(f"{WEIGHTS}/applied", DOWN, RESULT))
        names = [str(block.input.name), *self._vectors, *self._matrices, DOWN, WEIGHTS]
        types: dict[str, InputType] = dict.fromkeys(names, (np.dtype(np.float32), None))
        self._session = Session(nodes, types, [RESULT], {"": stage.opsets[""]}, threads)

    def run(self, states: Sequence[State]) -> list[State]:
        """Return each state after the stage. The sequences go together, so that an expert is widened once."""
        block = self._block

        def joined(value: ir.Value) -> np.ndarray:
            return np.concatenate([state[value][0] for state in states])

        routing = joined(block.routing)  # [token, expert, 1]
        rows = joined(block.input)
        total = np.zeros((len(routing), self._downs.shape[0]), np.float32)
        for expert in np.flatnonzero(routing.any(axis=0)).tolist():
            tokens = np.flatnonzero(routing[:, expert])
            feeds = {str(block.input.name): rows[tokens], WEIGHTS: routing[tokens, expert]}
            for name, x in self._vectors.items():
                feeds[name] = x.reshape(block.num_experts, -1)[expert] if x.ndim else x
            feeds |= {name: x.take_outputs(block.share(expert)).dequantize() for name, x in self._matrices.items()}
            feeds[DOWN] = self._downs.take_segment(expert, block.num_experts).dequantize()
            total[tokens] += self._session.run(feeds)[0]
        results = np.split(total, np.cumsum([state[block.routing].shape[1] for state in states])[:-1])
        return [self._stage.keep(state, [result[None]]) for state, result in zip(states, results, strict=True)]


def _load(node: ir.Node) -> Weight:
    found = find_matrix(node.inputs[1], transposed=True)
    assert found is not None
    return found.load()


def _matrix_name(node: ir.Node) -> str:
    return f"{node.outputs[0].name}/matrix"


def _multiply(rows: str, matrix: str, result: str) -> onnx.NodeProto:
    return onnx.helper.make_node("Gemm", [rows, matrix], [result], transB=1)
