"""Run a graph in ONNX Runtime a few nodes at a time, so that memory holds one stage's weights and never the model's.

A stage starts at a group of matmuls that share an input, and runs up to the next group. A mixture of experts is one
stage, since what passes between its matmuls is as wide as all its experts together.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

State = dict[ir.Value, NDArray[Any]]
"""The values of one sequence that later stages need, each [1, tokens, ...]."""

IR_VERSION = 12
PAST = (4, 5)  # Attention's inputs; a sequence is run whole, so it has no past


class StageError(RuntimeError):
    """ONNX Runtime refused a stage."""


@dataclass(frozen=True)
class Stage:
    """Consecutive nodes that depend on the tokens."""

    nodes: tuple[ir.Node, ...]
    constants: tuple[ir.Value, ...]
    inputs: tuple[ir.Value, ...]
    kept: tuple[ir.Value, ...]  # the state after it

    @property
    def matmuls(self) -> list[ir.Node]:
        return [node for node in self.nodes if node.op_type == "MatMul"]

    @property
    def attends(self) -> bool:
        """Whether one token affects another in it."""
        return any(node.op_type == "Attention" for node in self.nodes)


def split_stages(graph: ir.Graph) -> list[Stage]:
    """The stages that `logits` depends on. The last keeps only that."""
    logits = next(value for value in graph.outputs if value.name == "logits")
    varying: set[ir.Value] = set(graph.inputs)
    for node in graph:
        if varying.intersection(_inputs(node)):
            varying.update(node.outputs)
    needed, nodes = {logits}, []
    for node in reversed(graph):
        if node.outputs[0] in varying and needed.intersection(node.outputs):
            needed.update(_inputs(node))
            nodes.append(node)
    groups: list[list[ir.Node]] = [[]]
    shared = None
    routed: set[ir.Value] = set()  # a router's weights, and what they have weighted
    for node in reversed(nodes):
        weighted = node.op_type == "ScatterElements" or bool(routed.intersection(_inputs(node)))
        if node.op_type != "MatMul":
            routed.update(node.outputs if weighted else ())
        elif node.inputs[0] is not shared and not weighted:
            shared = node.inputs[0]
            groups.append([])
        groups[-1].append(node)
    stages, kept = [], [logits]
    for group in reversed(groups):
        made = {value for node in group for value in node.outputs}
        read = list(dict.fromkeys(value for node in group for value in _inputs(node) if value not in made))
        inputs = [value for value in read if value in varying]
        stages.append(Stage(tuple(group), tuple(x for x in read if x not in varying), tuple(inputs), tuple(kept)))
        kept = list(dict.fromkeys([*inputs, *(value for value in kept if value not in made)]))
    return stages[::-1]


def first_state(graph: ir.Graph, tokens: Sequence[int]) -> State:
    """What the first stage takes."""
    given = {"input_ids": np.array([tokens], np.int64), "position_ids": np.arange(len(tokens), dtype=np.int64)[None]}
    return {value: given[value.name] for value in graph.inputs if value.name in given}


class StageRunner:
    """One stage with its weights in float32. They are inputs of the session, so that a run can swap them."""

    def __init__(self, stage: Stage, threads: int) -> None:
        self._stage = stage
        self._matrices = {node.inputs[1] for node in stage.matmuls}.intersection(stage.constants)
        self._feeds = {self._feed_name(value): self._feed(value, {}) for value in stage.constants}
        self._outputs = [value for value in stage.kept if value.producer() in stage.nodes]
        self._session = _open_session(self._model(), threads)

    def run(self, states: Sequence[State], replaced: Mapping[ir.Value, NDArray[Any]] | None = None) -> list[State]:
        """Each state after the stage, with `replaced` standing in for those initializers."""
        swapped = [value for value in self._stage.constants if replaced and initializer_of(value) in replaced]
        constants = self._feeds | {self._feed_name(value): self._feed(value, replaced or {}) for value in swapped}
        results = []
        for state in states:
            feeds = constants | {str(value.name): state[value] for value in self._stage.inputs}
            made = self._session.run([value.name for value in self._outputs], feeds)
            known = state | dict(zip(self._outputs, made, strict=True))
            results.append({value: known[value] for value in self._stage.kept})
        return results

    def _feed_name(self, value: ir.Value) -> str:
        return f"{value.name}/by_output" if value in self._matrices else str(value.name)

    def _feed(self, value: ir.Value, replaced: Mapping[ir.Value, NDArray[Any]]) -> NDArray[Any]:
        """Matrices go in as checkpoints hold them. ONNX Runtime fuses the transpose, which NumPy would copy for."""
        array = read_constant(value, replaced)
        return np.asarray(array.T if value in self._matrices else array, order="C")

    def _model(self) -> onnx.ModelProto:
        helper, stage = onnx.helper, self._stage
        matrices = [value for value in stage.constants if value in self._matrices]
        nodes = [helper.make_node("Transpose", [self._feed_name(x)], [str(x.name)], perm=[1, 0]) for x in matrices]
        for node in stage.nodes:
            nodes.append(proto := ir.serde.serialize_node(node))
            if node.op_type == "Attention":
                del proto.input[PAST[0] :], proto.output[1:]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self._feeds.items()
        ]
        for value in stage.inputs:
            kind = onnx.TensorProto.INT64 if value.is_graph_input() else onnx.TensorProto.FLOAT
            inputs.append(helper.make_tensor_value_info(str(value.name), kind, None))
        outputs = [helper.make_tensor_value_info(str(x.name), onnx.TensorProto.FLOAT, None) for x in self._outputs]
        graph = stage.nodes[0].graph
        assert graph is not None
        opsets = [helper.make_opsetid("", graph.opset_imports[""])]
        body = helper.make_graph(nodes, "stage", inputs, outputs)
        return helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION)


def initializer_of(constant: ir.Value) -> ir.Value:
    """What a chain of casts, transposes and dequantization starts from."""
    node = constant.producer()
    return constant if node is None else initializer_of(_inputs(node)[0])


def read_constant(value: ir.Value, replaced: Mapping[ir.Value, NDArray[Any]]) -> NDArray[Any]:
    """The value of such a chain."""
    if (node := value.producer()) is None:
        assert value.const_value is not None
        return replaced[value] if value in replaced else value.const_value.numpy()
    first, *rest = (read_constant(x, replaced) for x in _inputs(node))
    match node.op_type:
        case "Cast":
            return first.astype(ir.DataType(node.attributes["to"].as_int()).numpy(), copy=False)
        case "Transpose":
            return first.transpose(node.attributes.get_ints("perm", range(first.ndim)[::-1]))
        case "DequantizeLinear":
            return _dequantize(node, first, *rest)
    assert node.op_type == "Identity", "every other constant has been folded"
    return first


def _dequantize(node: ir.Node, codes: NDArray[Any], scales: NDArray[Any], zeros: Any = None) -> NDArray[Any]:
    axis, block = node.attributes.get_int("axis", 1) if scales.size > 1 else 0, node.attributes.get_int("block_size", 0)
    values = np.moveaxis(codes, axis, -1).astype(np.float32)

    def spread(part: NDArray[Any]) -> NDArray[np.float32]:
        wide = part.astype(np.float32)
        return np.moveaxis(wide, axis, -1).repeat(block, axis=-1)[..., : values.shape[-1]] if block else wide

    if zeros is not None:
        values -= spread(zeros)
    values *= spread(scales)
    return np.moveaxis(values, -1, axis).astype(scales.dtype, copy=False)


def _inputs(node: ir.Node) -> list[ir.Value]:
    skipped = PAST if node.op_type == "Attention" else ()
    return [value for i, value in enumerate(node.inputs) if value is not None and i not in skipped]


def _open_session(model: onnx.ModelProto, threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # an output would keep a whole arena alive
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # NumPy needs the cores between runs
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions have no base of their own
        raise StageError(f"ONNX Runtime cannot run the graph ({str(error).splitlines()[0]})") from error
