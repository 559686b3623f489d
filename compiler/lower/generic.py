"""ONNX operators with no tuned kernel, as Relax operators for TVM to legalize. They are correct, not fast.

Only operators that treat each token by itself are listed, since a step mixes the tokens of many requests.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax

from precast.compiler.graph.fold import constant_shape
from precast.compiler.lower.context import Node
from precast.targets import ops

Shape = tuple[int, ...]
Build = Callable[..., Any]
"""From Relax tensors, [tokens, *shape] for activations and [1, *shape] for constants, to the result."""


@dataclass(frozen=True)
class Generic(ops.Op):
    """Whatever `build` computes."""

    operator: str
    arguments: tuple[ops.Rows | ops.Array, ...]
    shapes: tuple[Shape, ...]
    build: Build = field(repr=False)
    recipe: str  # all else that `build` depends on, so that the operation's `repr` identifies its kernels


def lower(node: Node) -> None:
    """The rule for each of `OPERATORS`."""
    OPERATORS[node.onnx.op_type](node)


def broadcast_shape(node: Node) -> Shape:
    """The feature shape of an element-wise node's result."""
    rank = _rank(node)
    try:
        return np.broadcast_shapes(*(node.feature_shape(i, rank) for i in _given(node)))
    except ValueError:
        raise node.refuse("the shapes of its inputs do not match") from None


def _given(node: Node) -> list[int]:
    return [i for i, value in enumerate(node.onnx.inputs) if value is not None]


def _rank(node: Node) -> int:
    return len(node.activation(next((i for i in _given(node) if node.is_activation(i)), 0)).shape)


def _emit(node: Node, numbers: Sequence[int], shape: Sequence[int], build: Build, output: int = 0) -> None:
    shapes = tuple(node.feature_shape(i, _rank(node)) for i in numbers)
    arguments = tuple(
        node.activation(i).rows if node.is_activation(i) else node.broadcast(i, own)
        for i, own in zip(numbers, shapes, strict=True)
    )
    attributes = {name: node.peek(name) for name in node.onnx.attributes}
    settings = {i: node.integers(i) for i in _given(node) if i not in numbers}
    recipe = repr((attributes, list(numbers), settings, output))
    node.emit(shape, lambda outputs: Generic(outputs, node.onnx.op_type, arguments, shapes, build, recipe), output)


def _each(build: Build, **defaults: float) -> Callable[[Node], None]:
    """An element-wise operator, with attributes that `build` takes by keyword."""

    def rule(node: Node) -> None:
        attributes = {name: node.attribute(name, default) for name, default in defaults.items()}
        _emit(node, _given(node), broadcast_shape(node), functools.partial(build, **attributes))

    return rule


def _folded(combine: Build) -> Callable[[Node], None]:
    return _each(lambda *tensors: functools.reduce(combine, tensors))


def _elu(x: Any, alpha: float) -> Any:
    below = relax.op.exp(relax.op.minimum(x, relax.const(0.0))) - relax.const(1.0)
    return relax.op.nn.relu(x) + below * relax.const(alpha)


def _clip(node: Node) -> None:
    limits = [{1: relax.op.maximum, 2: relax.op.minimum}[i] for i in _given(node)[1:]]

    def build(x: Any, *bounds: Any) -> Any:
        for limit, bound in zip(limits, bounds, strict=True):
            x = limit(x, bound)
        return x

    _each(build)(node)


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
    shape, epsilon = node.activation(0).shape, node.attribute("epsilon", 1e-5)
    axes = list(range(node.feature_axis(node.attribute("axis", -1), len(shape)) + 1, len(shape) + 1))
    node.attribute("stash_type")

    def build(x: Any, scale: Any, bias: Any = None) -> Any:
        centred = x - relax.op.mean(x, axes, keepdims=True)
        variance = relax.op.mean(centred * centred, axes, keepdims=True)
        scaled = centred / relax.op.sqrt(variance + relax.const(epsilon)) * scale
        return scaled if bias is None else scaled + bias

    _emit(node, _given(node), broadcast_shape(node), build)


def _concat(node: Node) -> None:
    shapes = [node.activation(i).shape for i in _given(node)]
    axis = node.feature_axis(node.attribute("axis"), len(shapes[0]))
    node.require(len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1, "its inputs' shapes do not match")
    result = [sum(shape[axis] for shape in shapes) if i == axis else size for i, size in enumerate(shapes[0])]
    _emit(node, _given(node), result, lambda *tensors: relax.op.concat(tensors, axis + 1))


def _gather(node: Node) -> None:
    """The indices travel as float32, like every constant, which is exact far beyond any width."""
    shape, indices = node.activation(0).shape, node.integers(1) or []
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
    shape, starts, stops = node.activation(0).shape, node.integers(1) or [], node.integers(2) or []
    axes = [node.feature_axis(axis, len(shape)) for axis in node.integers(3) or range(len(starts))]
    spans = zip(axes, starts, stops, node.integers(4) or [1] * len(axes), strict=True)
    _emit_slice(node, {axis: range(shape[axis])[start:stop:step] for axis, start, stop, step in spans})


def _split(node: Node) -> None:
    shape, count = node.activation(0).shape, node.attribute("num_outputs", len(node.onnx.outputs))
    axis, start = node.feature_axis(node.attribute("axis", 0), len(shape)), 0
    for output, size in enumerate(node.integers(1) or [-(-shape[axis] // count)] * count):
        _emit_slice(node, {axis: range(shape[axis])[start : start + size]}, output)
        start += size


OPERATORS: dict[str, Callable[[Node], None]] = {
    "Abs": _each(relax.op.abs),
    "Add": _each(relax.op.add),
    "Ceil": _each(relax.op.ceil),
    "Clip": _clip,
    "Concat": _concat,
    "Cos": _each(relax.op.cos),
    "Div": _each(relax.op.divide),
    "Elu": _each(_elu, alpha=1.0),
    "Erf": _each(relax.op.erf),
    "Exp": _each(relax.op.exp),
    "Floor": _each(relax.op.floor),
    "Gather": _gather,
    "Gelu": _each(relax.op.nn.gelu),
    "LayerNormalization": _layer_normalization,
    "LeakyRelu": _each(relax.op.nn.leakyrelu, alpha=0.01),
    "Log": _each(relax.op.log),
    "LogSoftmax": _along_axis(relax.op.nn.log_softmax),
    "Max": _folded(relax.op.maximum),
    "Min": _folded(relax.op.minimum),
    "Mul": _each(relax.op.multiply),
    "Pow": _each(relax.op.power),
    "Reciprocal": _each(lambda x: relax.const(1.0) / x),
    "ReduceMax": _reduction(relax.op.max),
    "ReduceMean": _reduction(relax.op.mean),
    "ReduceSum": _reduction(relax.op.sum),
    "Sign": _each(relax.op.sign),
    "Sin": _each(relax.op.sin),
    "Slice": _slice,
    "Softmax": _along_axis(relax.op.nn.softmax),
    "Softplus": _each(relax.op.nn.softplus),
    "Softsign": _each(lambda x: x / (relax.op.abs(x) + relax.const(1.0))),
    "Split": _split,
    "Sqrt": _each(relax.op.sqrt),
    "Sub": _each(relax.op.subtract),
    "Sum": _folded(relax.op.add),
}
