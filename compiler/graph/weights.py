"""How a canonical graph holds a weight: the one writer of that form, and its reader.

A float weight is an initializer, with a `Cast` if it is narrower than float32. A quantized one is its codes, scales
and any zero points, which feed a blocked `DequantizeLinear` that is labelled with the format's name. `two_level.py`
has the longer form of a weight with steps or mins, and `rotated_weights.py` that of a rotated one. The tensors are
lazy, so nothing is read or quantized until the graph is saved or lowered.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.compiler.graph import two_level
from precast.compiler.graph.fold import describe_node
from precast.compiler.graph.onnx_file import lazy_tensor, tensor_of
from precast.compiler.graph.rotated_weights import RotatedWriter, find_rotated, rotated_types
from precast.quantize.constants import constant_shape, is_constant
from precast.quantize.formats import (
    FLOAT_TYPES,
    FORMAT_LABEL,
    FORMATS,
    GROUP,
    Format,
    count_groups,
    format_of,
    unpacked_dtype,
)
from precast.quantize.graph import WeightSite, casts_to_float32, trace
from precast.quantize.weight import Reader, Weight
from precast.runtime.errors import ModelError


def write_weight(
    graph: ir.Graph, name: str, weight: Weight, *, transposed: bool, before: ir.Node | None = None
) -> ir.Value:
    """Add a weight at the graph's end or `before` a node. Return it in float32, [inputs, outputs] if `transposed`."""
    format = weight.format
    assert not format.is_rotated, "only `replace_weights` writes those, since they share initializers"
    outputs, inputs = weight.shape
    group_size = GROUP if weight.g_idx is None else int(np.count_nonzero(weight.g_idx == 0))
    axis = 0 if transposed else 1
    nodes = []

    def op(role: str, op_type: str, operands: list[ir.Value], **attributes: Any) -> ir.Value:
        output = ir.val(f"{name}.{role}")
        nodes.append(ir.node(op_type, operands, attributes, outputs=[output], name=output.name))
        return output

    operands = []
    for (role, read), dtype in zip(weight.parts.items(), _part_types(format), strict=True):
        is_regrouped = weight.g_idx is not None and role != "codes"
        shape = (outputs, math.ceil(inputs / group_size)) if is_regrouped else weight.part_shapes[role]
        own_name = f"{name}.{role}" if format.is_quantized else name
        tensor = part_tensor(own_name, dtype, shape[::-1] if transposed else shape, read, transposed=transposed)
        value = ir.val(own_name, dtype, tensor.shape.numpy(), const_value=tensor)
        graph.register_initializer(value)
        if (dtype in FLOAT_TYPES or role == "scales") and dtype != ir.DataType.FLOAT:
            value = op("float" if role == "codes" else f"wide_{role}", "Cast", [value], to=ir.DataType.FLOAT)
        operands.append(value)
    result = operands[0]
    if two_level.needs_nodes(format):
        result = two_level.write_nodes(graph, op, weight, dict(zip(weight.parts, operands, strict=True)), axis)
    elif format.is_quantized:
        result = op("dequantized", "DequantizeLinear", operands, axis=axis, block_size=group_size)
    for node in nodes:
        if node.op_type != "Cast" and format.name in FORMATS:
            node.metadata_props[FORMAT_LABEL] = format.name
    if before is None:
        graph.extend(nodes)
    else:
        graph.insert_before(before, nodes)
    return result


def part_tensor(
    name: str, dtype: ir.DataType, shape: tuple[int, ...], read: Reader, *, transposed: bool
) -> ir.LazyTensor:
    """Return one part of a weight as a lazy ONNX tensor. `shape` is the tensor's, after any transposition."""

    def read_as_stored() -> np.ndarray:
        array = read().view(dtype.numpy())
        return array.T if transposed else array.reshape(shape)

    return lazy_tensor(name, dtype, shape, read_as_stored)


def replace_weights(graph: ir.Graph, weights: Mapping[WeightSite, Weight]) -> None:
    """Make the users of each float initializer read a quantized weight in its place."""
    rotated = RotatedWriter(graph)
    order = {node: place for place, node in enumerate(graph)}
    for site, weight in weights.items():
        users = set(site.initializer.consumers())
        write = rotated.write if weight.format.is_rotated else partial(write_weight, graph)
        dequantized = write(site.name, weight, transposed=site.transposed, before=min(users, key=order.__getitem__))
        site.initializer.replace_all_uses_with(dequantized)
        for user in filter(casts_to_float32, users):
            user.outputs[0].replace_all_uses_with(dequantized)
            graph.remove(user, safe=True)
        del graph.initializers[site.name]


@dataclass(frozen=True)
class WeightInitializers:
    """The initializers that hold a weight in the form that `write_weight` gives it."""

    format: Format
    values: tuple[ir.Value, ...]  # in the order of `Weight.parts`
    transposed: bool
    inputs: int | None = None  # of a rotated weight, whose codes fill whole blocks

    @property
    def smoothing(self) -> ir.Value | None:
        """A rotated weight's smoothing scales, which have a row for each segment."""
        return self.values[-1] if self.format.is_rotated else None

    @property
    def segments(self) -> int:
        """The number of runs of the inputs that are rotated apart, one for each expert."""
        return constant_shape(self.smoothing)[0] if self.smoothing else 1

    def load(self) -> Weight:
        """Read the weight into memory."""
        arrays = [tensor.numpy().view(unpacked_dtype(tensor.dtype)) for tensor in map(tensor_of, self.values)]
        if self.format.is_rotated:
            codes, *by_output, smoothing = arrays
            if unused := 8 - self.format.code_type.bitwidth:  # the bits above a narrow code may not repeat its sign
                codes = codes * np.int8(1 << unused) >> unused
            return Weight.of(self.format, codes, *by_output, smoothing.reshape(1, -1), inputs=self.inputs)
        return Weight.of(self.format, *(array.T if self.transposed else array for array in arrays))


def find_initializers(root: ir.Value, transposed: bool) -> WeightInitializers | None:
    """Return the initializers of a constant matrix, or None if it is not in a form that the kernels read."""
    node = root.producer()
    if node is None:
        dtype = tensor_of(root).dtype
        return WeightInitializers(format_of(dtype), (root,), transposed) if dtype in FLOAT_TYPES else None
    rotated = find_rotated(root)
    label = (rotated.labelled if rotated else node).metadata_props.get(FORMAT_LABEL)
    if label is not None and label not in FORMATS:
        raise ModelError(
            f"{describe_node(node)} is in the weight format '{label}', which this Precast does not know. "
            "Upgrade Precast, or export the model again with this one."
        )
    if rotated and label is not None and (format := FORMATS[label]).is_rotated and not transposed:
        has_types = [tensor_of(value).dtype for value in rotated.values] == rotated_types(format)
        return WeightInitializers(format, rotated.values, transposed, rotated.inputs) if has_types else None
    axis = 0 if transposed else 1
    if label is not None and two_level.needs_nodes(format := FORMATS[label]):
        parts = two_level.find_parts(root, format, axis)
        is_intact = parts and [tensor_of(part).dtype for part in parts] == _part_types(format)
        return WeightInitializers(format, parts, transposed) if parts and is_intact else None
    if node.op_type != "DequantizeLinear" or node.attributes.get_int("block_size") != GROUP:
        return None
    traced = [trace(x) for x in node.inputs if x is not None]
    if node.attributes.get_int("axis", 1) % 2 != axis or any(flipped or part.producer() for part, flipped in traced):
        return None
    values = tuple(part for part, _ in traced)
    grid = tuple(count_groups(extent) if i == axis else extent for i, extent in enumerate(constant_shape(root)))
    if any(constant_shape(value) != grid for value in values[1:]):
        return None
    # An edit may have changed the types under a label, so the label only says which format to try first.
    types = [tensor_of(value).dtype for value in values]
    for format in sorted(FORMATS.values(), key=lambda format: format.name != label):
        is_grouped = format.is_quantized and not format.is_rotated
        if is_grouped and types == _part_types(format) and (format.name == label or not format.codebook):
            return WeightInitializers(format, values, transposed)
    return None


def find_matrix(value: ir.Value | None, *, transposed: bool) -> WeightInitializers | None:
    """Return the initializers of a node's input, or None unless that is a matrix in a form that the kernels read."""
    if value is None or not is_constant(value) or len(constant_shape(value)) != 2:
        return None
    root, flipped = trace(value)
    return find_initializers(root, transposed ^ flipped)


def _part_types(format: Format) -> list[ir.DataType]:
    scales = [format.scale_type] if format.scale_type else []
    zeros = [format.code_type] if format.has_zeros else []
    steps = [format.step_type] if format.step_type else []
    return [format.code_type, *scales, *zeros, *steps, *([*scales, *steps] if format.has_mins else [])]
