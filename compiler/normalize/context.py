"""Settle how many positions a plan has, and cut the graph's tables to that."""

import onnx_ir as ir

from precast.compiler.onnx_file import lazy_tensor, tensor_of
from precast.runtime.errors import OptionError

METADATA_KEY = "max_context"


def limit_context(model: ir.Model, asked: int | None) -> int:
    """`asked`, or else the most that the model's metadata and its rotary tables allow."""
    rotations = [node for node in model.graph if node.op_type == "RotaryEmbedding"]
    tables = {
        x for node in rotations for x in node.inputs[1:3] if x and x.const_value and len(x.const_value.shape) == 2
    }
    stated = model.metadata_props.get(METADATA_KEY, "")
    limits = [tensor_of(table).shape.numpy()[0] for table in tables] + ([int(stated)] if stated.isdecimal() else [])
    if asked is None and not limits:
        raise OptionError("The graph does not say how long its context is. Give --max-context.", field="max_context")
    if asked is not None and limits and asked > min(limits):
        raise OptionError(f"The model has {min(limits):,} positions. Lower --max-context to that.", field="max_context")
    context = asked or min(limits)
    model.metadata_props[METADATA_KEY] = str(context)
    for table in tables:
        _keep_rows(table, context)
    return context


def _keep_rows(table: ir.Value, rows: int) -> None:
    whole = tensor_of(table)
    shape = (rows, whole.shape.numpy()[1])
    table.const_value = lazy_tensor(str(table.name), whole.dtype, shape, lambda: whole.numpy()[:rows])
    table.shape = ir.Shape(shape)
