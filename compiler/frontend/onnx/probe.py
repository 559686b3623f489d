"""One call of a graph, worked out without its weights: every value's shape, and the values that need no tokens.

Masks and rope angles are computed from shapes and positions, by nodes that differ with each version of each exporter.
Evaluating those nodes tells what they mean, however they are spelled.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.onnx.interface import Arrays, Interface, inputs_of, numpy_type, past_shape
from precast.compiler.graph.fold import describe_node, evaluate, run_node
from precast.quantize.constants import is_constant
from precast.quantize.operators import node_signature
from precast.runtime.errors import ModelError

Shape = tuple[int, ...]
Typed = tuple[int, Shape]  # an element type and a shape
LONGEST_SHAPE = 8  # values no larger may be shapes, axes or bounds, which shape inference needs to see


def unsupported(node: ir.Node, reason: str) -> ModelError:
    """Return the error for a node that has no canonical form."""
    return ModelError(f"Cannot normalize {describe_node(node)}: {reason}. docs/onnx.md lists what Precast takes.")


class Probe:
    """A call with `count` tokens of one sequence, after `past` others. Nothing is computed until it is asked for."""

    def __init__(self, interface: Interface, past: int, count: int) -> None:
        self.past = past
        self.count = count
        self.activations = interface.activations
        self._values = interface.settings_for(past, count)
        self._values[interface.tokens] = np.full((1, count), -1, numpy_type(interface.tokens))  # none is padding
        shapes = {x: array.shape for x, array in self._values.items()}
        shapes |= {value: past_shape(value, past) for value in interface.pasts}
        self._types = {value: (int(value.dtype or 0), shape) for value, shape in shapes.items()}
        self._pasts = interface.pasts
        self._waiting = iter(interface.nodes)

    @property
    def positions(self) -> NDArray[np.int64]:
        return self.past + np.arange(self.count)

    def shape(self, value: ir.Value) -> Shape:
        return self._type(value)[1]

    def value(self, value: ir.Value) -> NDArray[Any]:
        """Compute a value that does not depend on the tokens."""
        if is_constant(value):
            return evaluate(value)
        if value not in self._values:
            node = value.producer()
            assert node is not None and value not in self.activations
            self._values |= self.run(node, {})
        return self._values[value]

    def run(self, node: ir.Node, given: Arrays) -> Arrays:
        """Compute a node's outputs, with `given` standing in for its activations."""
        if node.op_type in ("Shape", "Size"):
            given = {x: np.broadcast_to(False, self.shape(x)) for x in inputs_of(node)}
        arrays = {x: given[x] if x in given else self.value(x) for x in inputs_of(node)}
        try:
            with np.errstate(all="ignore"):
                results = run_node(node, arrays)
        except Exception as error:  # each operator's reference raises what NumPy does
            length = self.past + self.count
            raise unsupported(node, f"it cannot be computed for {length:,} tokens ({error})") from error
        return dict(zip(node.outputs, results, strict=False))

    def _type(self, value: ir.Value) -> Typed:
        if (tensor := value.const_value) is not None:
            return int(tensor.dtype), tuple(tensor.shape.numpy())
        while value not in self._types:
            node = next(self._waiting)
            self._types |= zip(node.outputs, self._infer(node), strict=True)
        return self._types[value]

    def _infer(self, node: ir.Node) -> Sequence[Typed]:
        """Infer the types of a node's outputs without computing a mask, whose size is the square of the context."""
        types = [x and self._type(x) for x in node.inputs]
        if node.op_type == "Concat" and node.inputs[0] in self._pasts and (new := types[-1]) and len(new[1]) == 4:
            types[0] = new[0], (*new[1][:2], self.past, new[1][3])  # the graph may leave the past's other sizes open
        if rule := _OTHER_SHAPES.get(node.op_type if node.domain or node.op_type.startswith("Simplified") else ""):
            return [rule(node, *types)] * len(node.outputs)
        small = [x and self._small(x) for x in node.inputs]
        try:
            return _infer_standard(*node_signature(node), tuple(types), tuple(small))
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            if node.outputs[0] in self.activations:
                known = not node.domain and onnx.defs.has(node.op_type)
                reason = f"its shape is unknown ({error})" if known else "there is no rule for that operator"
                raise unsupported(node, reason) from error
        return [(int(ir.DataType.from_numpy(self.value(x).dtype)), self.value(x).shape) for x in node.outputs]

    def _small(self, value: ir.Value) -> bytes | None:
        shape = self.shape(value)
        if value in self.activations or len(shape) > 1 or math.prod(shape) > LONGEST_SHAPE:
            return None
        return bytes(onnx.numpy_helper.from_array(self.value(value)).SerializeToString())


@functools.lru_cache(maxsize=1024)
def _infer_standard(
    node: bytes, opset: int, types: tuple[Typed | None, ...], small: tuple[bytes | None, ...]
) -> list[Typed]:
    proto = onnx.NodeProto.FromString(node)
    found = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(proto.op_type, opset, proto.domain),
        proto,
        {name: onnx.helper.make_tensor_type_proto(*x) for name, x in zip(proto.input, types, strict=True) if x},
        {name: onnx.TensorProto.FromString(x) for name, x in zip(proto.input, small, strict=True) if x},
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    tensors = [found.get(name, onnx.TypeProto()).tensor_type for name in proto.output]
    if not all(x.HasField("shape") and all(axis.HasField("dim_value") for axis in x.shape.dim) for x in tensors):
        raise onnx.shape_inference.InferenceError("it depends on values")
    return [(x.elem_type, tuple(axis.dim_value for axis in x.shape.dim)) for x in tensors]


def _same_shape(node: ir.Node, x: Typed, *rest: Typed | None) -> Typed:
    return x


def _product_shape(node: ir.Node, x: Typed, *rest: Typed | None) -> Typed:
    return x[0], (*x[1][:-1], node.attributes["N"].as_int())


def _embedding_shape(node: ir.Node, table: Typed, tokens: Typed, scales: Typed, *rest: Typed | None) -> Typed:
    packed = 8 // node.attributes.get_int("bits", 4) if table[0] == ir.DataType.UINT8 else 1
    return scales[0], (*tokens[1], table[1][-1] * packed)


def _attention_shape(node: ir.Node, query: Typed, key: Typed | None, *rest: Typed | None) -> Typed:
    heads = node.attributes["num_heads"].as_int()
    kv_heads = node.attributes["kv_num_heads"].as_int()
    *leading, width = query[1]
    return query[0], (*leading, width if key else width * heads // (heads + 2 * kv_heads))


_OTHER_SHAPES: dict[str, Callable[..., Typed]] = {
    **dict.fromkeys(("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"), _same_shape),
    **dict.fromkeys(("SkipLayerNormalization", "RotaryEmbedding", "Gelu", "FastGelu", "QuickGelu"), _same_shape),
    "MultiHeadAttention": _same_shape,
    "MatMulNBits": _product_shape,
    "GatherBlockQuantized": _embedding_shape,
    "GroupQueryAttention": _attention_shape,
}
"""The output types of ONNX Runtime's own operators, which `onnx` has no schemas for."""
