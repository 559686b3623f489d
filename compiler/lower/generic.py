"""Lower ONNX operators that have no tuned kernel to Relax operators, for TVM to legalize. They are correct, not fast.

Only operators that treat each token by itself are listed, since a step mixes the tokens of many requests.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax

from precast.compiler.lower.context import Node
from precast.quantize.constants import constant_shape
from precast.targets import ops
from precast.targets.layout.tiling import ceil_div

Shape = tuple[int, ...]
Build = Callable[..., Any]
"""A function of Relax tensors: [tokens, *shape] for activations, and [1, *shape] for constants."""


@dataclass(frozen=True)
class Generic(ops.Op):
    """An operation that has no kernel of ours: `build` writes it in Relax operators."""

    operator: str
    arguments: tuple[ops.Rows | ops.Array, ...]
    shapes: tuple[Shape, ...]  # of one token of each argument
    build: Build = field(repr=False)
    recipe: str  # all else that `build` depends on, so that the operation's `repr` identifies its kernels


def lower(node: Node) -> None:
    """Lower a node whose operator is one of `OPERATORS`."""
    OPERATORS[node.onnx.op_type](node)


def broadcast_shape(node: Node) -> Shape:
    """Return the feature shape of an element-wise node's result."""
    rank = _rank(node)
    try:
        return np.broadcast_shapes(*(node.feature_shape(i, rank) for i in _present_inputs(node)))
    except ValueError:
        raise node.refuse("the shapes of its inputs do not match") from None


def _present_inputs(node: Node) -> list[int]:
    return [i for i, value in enumerate(node.onnx.inputs) if value is not None]


def _rank(node: Node) -> int:
    return len(node.activation(next((i for i in _present_inputs(node) if node.is_activation(i)), 0)).shape)


def _emit(node: Node, numbers: Sequence[int], shape: Sequence[int], build: Build, output: int = 0) -> None:
    """Emit a `Generic` whose arguments are the node's inputs with these `numbers`."""
    shapes = tuple(node.feature_shape(i, _rank(node)) for i in numbers)
    arguments = tuple(
        node.activation(i).rows if node.is_activation(i) else node.broadcast(i, own)
        for i, own in zip(numbers, shapes, strict=True)
    )
    attributes = {name: node.peek(name) for name in node.onnx.attributes}
    settings = {i: node.integers(i) for i in _present_inputs(node) if i not in numbers}
    recipe = repr((attributes, list(numbers), settings, output))
    node.emit(shape, lambda outputs: Generic(outputs, node.onnx.op_type, arguments, shapes, build, recipe), output)


def _elementwise(build: Build, **defaults: float) -> Callable[[Node], None]:
    """Return the rule for an element-wise operator. `build` takes the attributes in `defaults` by keyword."""

    def rule(node: Node) -> None:
        attributes = {name: node.attribute(name, default) for name, default in defaults.items()}
        _emit(node, _present_inputs(node), broadcast_shape(node), functools.partial(build, **attributes))

    return rule


def _variadic(combine: Build) -> Callable[[Node], None]:
    return _elementwise(lambda *tensors: functools.reduce(combine, tensors))


def _elu(x: Any, alpha: float) -> Any:
    below = relax.op.exp(relax.op.minimum(x, relax.const(0.0))) - relax.const(1.0)
    return relax.op.nn.relu(x) + below * relax.const(alpha)


def _clip(node: Node) -> None:
    limits = [{1: relax.op.maximum, 2: relax.op.minimum}[i] for i in _present_inputs(node)[1:]]

    def build(x: Any, *bounds: Any) -> Any:
        for limit, bound in zip(limits, bounds, strict=True):
            x = limit(x, bound)
        return x

    _elementwise(build)(node)


def _along_axis(operator: Build) -> Callable[[Node], None]:
    def rule(node: Node) -> None:
        shape = node.activation(0).shape
        axis = node.feature_axis(node.attribute("axis", -1), len(shape))
        _emit(node, [0], shape, lambda x: operator(x, axis=axis + 1))

    return rule


def _reduction(operator: Build) -> Callable[[Node], None]:
    def rule(node: Node) -> None:
        shape = node.activation(0).shape
        axes = [node.feature_axis(axis, len(shape)) for axis in node.integers(1) or node.attribute("axes", [0])]
        node.attribute("noop_with_empty_axes")
        node.require(node.attribute("keepdims", 1), "it should keep its axes")
        result = [1 if axis in axes else size for axis, size in enumerate(shape)]
        _emit(node, [0], result, lambda x: operator(x, axis=[axis + 1 for axis in axes], keepdims=True))

    return rule


def _layer_normalization(node: Node) -> None:
    shape = node.activation(0).shape
    epsilon = node.attribute("epsilon", 1e-5)
    axes = list(range(node.feature_axis(node.attribute("axis", -1), len(shape)) + 1, len(shape) + 1))
    node.attribute("stash_type")

    def build(x: Any, scale: Any, bias: Any = None) -> Any:
        centred = x - relax.op.mean(x, axes, keepdims=True)
        variance = relax.op.mean(centred * centred, axes, keepdims=True)
        scaled = centred / relax.op.sqrt(variance + relax.const(epsilon)) * scale
        return scaled if bias is None else scaled + bias

    _emit(node, _present_inputs(node), broadcast_shape(node), build)


def _concat(node: Node) -> None:
    shapes = [node.activation(i).shape for i in _present_inputs(node)]
    axis = node.feature_axis(node.attribute("axis"), len(shapes[0]))
    node.require(len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1, "its inputs' shapes do not match")
    result = [sum(shape[axis] for shape in shapes) if i == axis else size for i, size in enumerate(shapes[0])]
    _emit(node, _present_inputs(node), result, lambda *tensors: relax.op.concat(tensors, axis + 1))


def _gather(node: Node) -> None:
    """Lower a gather of features. Its indices are stored as float32, like every constant, exact up to 2**24."""
    shape = node.activation(0).shape
    indices = node.integers(1) or []
    axis = node.feature_axis(node.attribute("axis", 0), len(shape))
    node.require(len(constant_shape(node.constant(1))) == 1 and indices, "its indices should be a list")
    node.require(min(indices) >= 0 and max(indices) < shape[axis], f"its indices should be 0 to {shape[axis] - 1}")

    def build(x: Any, places: Any) -> Any:
        return relax.op.take(x, relax.op.astype(relax.op.reshape(places, [len(indices)]), "int32"), axis + 1, "clip")

    _emit(node, [0, 1], [len(indices) if i == axis else size for i, size in enumerate(shape)], build)


def _emit_slice(node: Node, kept: dict[int, range], output: int = 0) -> None:
    node.require(
        all(span and span.step > 0 for span in kept.values()), "its slices should run forwards and not be empty"
    )
    result = [len(kept.get(axis, range(size))) for axis, size in enumerate(node.activation(0).shape)]
    starts, stops, steps = ([getattr(span, part) for span in kept.values()] for part in ("start", "stop", "step"))
    _emit(node, [0], result, lambda x: relax.op.strided_slice(x, [a + 1 for a in kept], starts, stops, steps), output)


def _slice(node: Node) -> None:
    shape = node.activation(0).shape
    starts = node.integers(1) or []
    stops = node.integers(2) or []
    axes = [node.feature_axis(axis, len(shape)) for axis in node.integers(3) or range(len(starts))]
    spans = zip(axes, starts, stops, node.integers(4) or [1] * len(axes), strict=True)
    _emit_slice(node, {axis: range(shape[axis])[start:stop:step] for axis, start, stop, step in spans})


def _split(node: Node) -> None:
    shape = node.activation(0).shape
    count = node.attribute("num_outputs", len(node.onnx.outputs))
    axis = node.feature_axis(node.attribute("axis", 0), len(shape))
    start = 0
    for output, size in enumerate(node.integers(1) or [ceil_div(shape[axis], count)] * count):
        _emit_slice(node, {axis: range(shape[axis])[start : start + size]}, output)
        start += size


OPERATORS: dict[str, Callable[[Node], None]] = {
    "Abs": _elementwise(relax.op.abs),
    "Add": _elementwise(relax.op.add),
    "Ceil": _elementwise(relax.op.ceil),
    "Clip": _clip,
    "Concat": _concat,
    "Cos": _elementwise(relax.op.cos),
    "Div": _elementwise(relax.op.divide),
    "Elu": _elementwise(_elu, alpha=1.0),
    "Exp": _elementwise(relax.op.exp),
    "Floor": _elementwise(relax.op.floor),
    "Gather": _gather,
    "LayerNormalization": _layer_normalization,
    "LeakyRelu": _elementwise(relax.op.nn.leakyrelu, alpha=0.01),
    "Log": _elementwise(relax.op.log),
    "LogSoftmax": _along_axis(relax.op.nn.log_softmax),
    "Max": _variadic(relax.op.maximum),
    "Min": _variadic(relax.op.minimum),
    "Mul": _elementwise(relax.op.multiply),
    "Pow": _elementwise(relax.op.power),
    "Reciprocal": _elementwise(lambda x: relax.const(1.0) / x),
    "ReduceMax": _reduction(relax.op.max),
    "ReduceMean": _reduction(relax.op.mean),
    "ReduceSum": _reduction(relax.op.sum),
    "Sign": _elementwise(relax.op.sign),
    "Sin": _elementwise(relax.op.sin),
    "Slice": _slice,
    "Softmax": _along_axis(relax.op.nn.softmax),
    "Softplus": _elementwise(relax.op.nn.softplus),
    "Softsign": _elementwise(lambda x: x / (relax.op.abs(x) + relax.const(1.0))),
    "Split": _split,
    "Sqrt": _elementwise(relax.op.sqrt),
    "Sub": _elementwise(relax.op.subtract),
    "Sum": _variadic(relax.op.add),
}
