"""Run a graph in ONNX Runtime a few nodes at a time, so that memory holds one stage's weights and never the model's.

In a canonical graph, a stage starts at a group of matmuls that share an input, and runs up to the next group. An MoE
block is one stage, since what passes between its matmuls is as wide as all its experts together.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from precast.quantize.constants import read_constant
from precast.quantize.pooling import find_result
from precast.quantize.recurrent import DOMAIN, definition, is_recurrent, without_past
from precast.quantize.session import InputType, Session

State = dict[ir.Value, NDArray[Any]]
"""The values of one sequence that later stages need, each [1, tokens, ...]."""

Grouping = Callable[[Sequence[ir.Node]], list[list[ir.Node]]]

PAST = (4, 5)  # Attention's inputs; a sequence is run whole, so it has no past


@dataclass(frozen=True)
class Stage:
    """Consecutive nodes that are not constant."""

    nodes: tuple[ir.Node, ...]
    constants: tuple[ir.Value, ...]
    inputs: tuple[ir.Value, ...]  # what it reads of the state before it
    kept: tuple[ir.Value, ...]  # the state after it

    @property
    def outputs(self) -> list[ir.Value]:
        """The values that the stage computes for later ones."""
        return [value for value in self.kept if value.producer() in self.nodes]

    @property
    def matmuls(self) -> list[ir.Node]:
        return [node for node in self.nodes if node.op_type == "MatMul"]

    @property
    def attends(self) -> bool:
        """Whether one token affects another in this stage."""
        return any(node.op_type == "Attention" or is_recurrent(node) for node in self.nodes)

    @property
    def opsets(self) -> dict[str, int]:
        assert self.nodes[0].graph is not None
        return self.nodes[0].graph.opset_imports

    def run(self, session: Session, constants: Mapping[str, NDArray[Any]], state: State) -> State:
        """Return the state after the stage, given a session of its nodes and the constants that that takes."""
        return self.keep(state, session.run({**constants, **{str(value.name): state[value] for value in self.inputs}}))

    def keep(self, state: State, results: Sequence[NDArray[Any]]) -> State:
        """Return the state after the stage, given the one before it and the values of its `outputs`."""
        known = state | dict(zip(self.outputs, results, strict=True))
        return {value: known[value] for value in self.kept}


def link_stages(
    groups: Sequence[Sequence[ir.Node]],
    results: Sequence[ir.Value],
    is_constant: Callable[[ir.Value], bool],
    inputs_of: Callable[[ir.Node], Iterable[ir.Value]],
) -> list[Stage]:
    """Make a stage of each group of nodes, with what it reads and what it must pass on. The last keeps `results`."""
    stages = []
    kept = list(results)
    for group in reversed(groups):
        made = {value for node in group for value in node.outputs}
        read = list(dict.fromkeys(value for node in group for value in inputs_of(node) if value not in made))
        inputs = [value for value in read if not is_constant(value)]
        stages.append(Stage(tuple(group), tuple(filter(is_constant, read)), tuple(inputs), tuple(kept)))
        kept = list(dict.fromkeys([*inputs, *(value for value in kept if value not in made)]))
    return stages[::-1]


def split_stages(graph: ir.Graph, group: Grouping | None = None) -> list[Stage]:
    """Return the stages of a canonical graph that its result depends on."""
    logits = find_result(graph)
    assert logits is not None
    varying: set[ir.Value] = set(graph.inputs)
    for node in graph:
        if varying.intersection(_inputs(node)):
            varying.update(node.outputs)
    needed = {logits}
    nodes = []
    for node in reversed(graph):
        if node.outputs[0] in varying and needed.intersection(node.outputs):
            needed.update(_inputs(node))
            nodes.append(node)
    return link_stages((group or _group_by_matmul)(nodes[::-1]), [logits], lambda value: value not in varying, _inputs)


def _group_by_matmul(nodes: Sequence[ir.Node]) -> list[list[ir.Node]]:
    groups: list[list[ir.Node]] = [[]]
    shared_input = None
    routed: set[ir.Value] = set()  # a router's weights, and what they have weighted
    for node in nodes:
        weighted = node.op_type == "ScatterElements" or bool(routed.intersection(_inputs(node)))
        if node.op_type != "MatMul":
            routed.update(node.outputs if weighted else ())
        elif node.inputs[0] is not shared_input and not weighted:
            shared_input = node.inputs[0]
            groups.append([])
        groups[-1].append(node)
    return groups


def first_state(graph: ir.Graph, tokens: Sequence[int], types: Sequence[int] = ()) -> State:
    """Return the state that the first stage takes for one sequence."""
    given = {"input_ids": np.array([tokens], np.int64), "position_ids": np.arange(len(tokens), dtype=np.int64)[None]}
    given["token_type_ids"] = np.array([types or [0] * len(tokens)], np.int64)
    return {value: given[value.name] for value in graph.inputs if value.name in given}


class StageRunner:
    """One stage of a canonical graph, with its weights in float32."""

    def __init__(self, stage: Stage, threads: int) -> None:
        self._stage = stage
        self._matrices = {node.inputs[1] for node in stage.matmuls}.intersection(stage.constants)
        self._feeds = {self._feed_name(value): self._feed(value) for value in stage.constants}
        types: dict[str, InputType] = {name: (array.dtype, array.shape) for name, array in self._feeds.items()}
        for value in stage.inputs:
            types[str(value.name)] = (np.dtype(np.int64 if value.is_graph_input() else np.float32), None)
        outputs = [str(value.name) for value in stage.outputs]
        opsets = {domain: version for domain, version in stage.opsets.items() if domain in ("", DOMAIN)}
        functions = [definition(name) for name in sorted({x.op_type for x in stage.nodes if is_recurrent(x)})]
        self._session = Session(self._nodes(), types, outputs, opsets, threads, functions=functions)

    def run(self, states: Sequence[State]) -> list[State]:
        """Return each state after the stage."""
        return [self._stage.run(self._session, self._feeds, state) for state in states]

    def _feed_name(self, value: ir.Value) -> str:
        return f"{value.name}/by_output" if value in self._matrices else str(value.name)

    def _feed(self, value: ir.Value) -> NDArray[Any]:
        """Return a constant, and a matrix as [outputs, inputs]: ONNX Runtime fuses a transpose, where NumPy copies."""
        array = read_constant(value, {})
        return np.asarray(array.T if value in self._matrices else array, order="C")

    def _nodes(self) -> list[onnx.NodeProto]:
        nodes = [
            onnx.helper.make_node("Transpose", [self._feed_name(value)], [str(value.name)], perm=[1, 0])
            for value in self._stage.constants
            if value in self._matrices
        ]
        for node in self._stage.nodes:
            if is_recurrent(node):
                nodes += without_past(node)
                continue
            proto = ir.serde.serialize_node(node)
            if node.op_type == "Attention":
                scores = proto.output[3:]  # which sinks read
                del proto.input[PAST[0] :], proto.output[1:]
                proto.output.extend(["", "", *scores] if scores else [])
            nodes.append(proto)
        return nodes


def _inputs(node: ir.Node) -> list[ir.Value]:
    if is_recurrent(node):
        return [value for value in node.inputs[:-1] if value is not None]
    skipped = PAST if node.op_type == "Attention" else ()
    return [value for i, value in enumerate(node.inputs) if value is not None and i not in skipped]
