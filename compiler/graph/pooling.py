"""Write the parts of a canonical graph that gives one row for each text, and keep its task in its metadata."""

import msgspec
import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from precast.quantize.pooling import SPELLINGS
from precast.quantize.recurrent import is_recurrent
from precast.runtime.errors import ModelError
from precast.runtime.plan.tasks import Pooling, Task

HIDDEN_STATES = "last_hidden_state"  # the result of a graph that is yet to be given its pooling
TASK_KEY = "precast.task"


def append_node(
    graph: ir.Graph, name: str, op_type: str, *inputs: ir.Value | np.ndarray, **attributes: float
) -> ir.Value:
    """Add a node with one output at the graph's end. Arrays become initializers."""
    values = []
    for number, given in enumerate(inputs):
        if isinstance(given, np.ndarray):
            tensor = ir.Tensor(given, name=f"{name}.input{number}")
            given = ir.val(tensor.name, tensor.dtype, given.shape, const_value=tensor)
            graph.register_initializer(given)
        values.append(given)
    graph.append(ir.node(op_type, values, attributes, outputs=[output := ir.val(name)], name=name))
    return output


def append_pooling(graph: ir.Graph, x: ir.Value, mode: str) -> ir.Value:
    """Add the node that makes one row of each text's tokens, and return that row: [batch, 1, features]."""
    op_type, constants = SPELLINGS[mode]
    return append_node(graph, "pooling", op_type, x, *(np.array(own, np.int64) for own in constants))


def set_result(model: ir.Model, value: ir.Value, name: str, size: int) -> None:
    """Make `value` the graph's first output in place of the one that is there, and drop what only that one needed."""
    value.name = name
    value.dtype = ir.DataType.FLOAT
    value.shape = ir.Shape(["batch", "tokens" if name == HIDDEN_STATES else 1, size])
    model.graph.outputs[0] = value
    RemoveUnusedNodesPass()(model)


def forget_past(graph: ir.Graph, mode: str) -> None:
    """Have a decoder attend within whole texts, since a pooling over all their tokens cannot be done in pieces."""
    if any(map(is_recurrent, graph)):
        raise ModelError(f"A model with recurrent layers can pool only by lasttoken, and this one asks for {mode}.")
    del graph.outputs[1:]
    for node in graph:
        if node.op_type == "Attention" and len(node.inputs) > 3:
            node.resize_inputs(3)
            if len(node.outputs) < 4:  # sinks read the fourth, and lowering names them
                node.resize_outputs(1)
    for value in [value for value in graph.inputs if str(value.name).startswith("past")]:
        graph.inputs.remove(value)


def record_task(model: ir.Model, task: Task, pooling: Pooling) -> None:
    """Write what the graph is for into its metadata."""
    model.metadata_props[TASK_KEY] = msgspec.json.encode((task, pooling)).decode()


def read_task(model: ir.Model) -> tuple[Task, Pooling | None]:
    """Return what the graph is for. One that does not say generates text."""
    if TASK_KEY not in model.metadata_props:
        return "generate", None
    try:
        return msgspec.json.decode(model.metadata_props[TASK_KEY], type=tuple[Task, Pooling])
    except msgspec.DecodeError as error:
        raise ModelError(f"The graph's metadata {TASK_KEY} cannot be read ({error}). Export it again.") from error
