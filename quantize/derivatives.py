"""The gradients of a canonical graph's operators, for one sequence.

They only rank weights. So an operator with no rule here, such as a recurrence, gets a gradient of the right size in a
random direction, which costs one more run of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.quantize.operators import Array, attention, run_operator

STEP = 1e-3  # of a finite difference, as a share of the input's size
ELEMENTWISE = ("Sub", "Div", "Max", "Min", "Neg", "Relu", "Gelu", "Erf", "Exp", "Sqrt", "Pow", "Softplus")
MOVING = ("Transpose", "Slice", "Split", "Concat", "Gather", "GatherElements", "Expand", "Tile")
RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Identity", "Cast")


@dataclass(frozen=True)
class Call:
    """A node as it ran on a sequence, and the gradients of its outputs. Whatever is absent is None."""

    node: ir.Node
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    gradients: Sequence[Any]
    tokens: int

    @property
    def gradient(self) -> Any:
        return self.gradients[0]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: attribute.value for name, attribute in self.node.attributes.items()}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the node's outputs for other inputs."""
        return run_operator(self.node, inputs, [slice(0, self.tokens)], np.float32)

    def run_with(self, number: int, array: Array) -> list[Any]:
        """Return the node's outputs with one input replaced."""
        return self.run([array if i == number else x for i, x in enumerate(self.inputs)])


def input_gradients(call: Call, numbers: Sequence[int]) -> list[Array]:
    """Return the gradient of each of these inputs."""
    if call.node.op_type == "Attention":
        gradients = _attention(call)
        return [gradients[number] for number in numbers]
    rule = _RULES.get(call.node.op_type, _probe)
    return [_unbroadcast(rule(call, number), call.inputs[number].shape) for number in numbers]


def random_signs(shape: tuple[int, ...], random: np.random.RandomState) -> Array:
    """Return an array of 1 and -1."""
    return (random.randint(0, 2, shape, np.int8) * 2 - 1).astype(np.float32)


def _unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size < gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape).astype(np.float32, copy=False)


def _elementwise(call: Call, number: int) -> Any:
    x = call.inputs[number]
    step = STEP * (np.abs(x) + np.abs(x).mean()) + np.float32(1e-20)
    return call.gradient * (call.run_with(number, x + step)[0] - call.outputs[0]) / step


def _moving(call: Call, number: int) -> Any:
    """Run the operator on the elements' own numbers, which shows where each one goes."""
    x = call.inputs[number]
    inputs = [np.zeros(y.shape) if y is not None and y.dtype.kind == "f" else y for y in call.inputs]
    inputs[number] = np.arange(1.0, x.size + 1).reshape(x.shape)
    total = np.zeros(x.size + 1)
    for sources, gradient in zip(call.run(inputs), call.gradients, strict=True):
        if gradient is not None:
            total += np.bincount(sources.astype(np.intp).ravel(), gradient.ravel(), len(total))
    return total[1:].reshape(x.shape)


def _probe(call: Call, number: int) -> Any:
    x = call.inputs[number]
    signs = random_signs(x.shape, np.random.RandomState(number))
    step = STEP * np.sqrt(np.square(np.nan_to_num(x, neginf=0)).mean()) + np.float32(1e-20)
    outputs = zip(call.run_with(number, x + step * signs), call.outputs, call.gradients, strict=False)
    changes = [(after - before) / step * gradient for after, before, gradient in outputs if gradient is not None]
    return signs * np.sqrt(sum(np.square(change).sum() for change in changes) / x.size)


def _normalization(call: Call, number: int) -> Any:
    if number:
        return _probe(call, number)
    x, scale = call.inputs[:2]
    axes = tuple(range(call.settings.get("axis", -1) % x.ndim, x.ndim))
    gradient = call.gradient * scale
    if call.node.op_type == "LayerNormalization":
        x, gradient = (array - array.mean(axes, keepdims=True) for array in (x, gradient))
    squares = np.square(x).mean(axes, keepdims=True) + call.settings.get("epsilon", 1e-5)
    return (gradient - x * ((gradient * x).mean(axes, keepdims=True) / squares)) / np.sqrt(squares)


def _rotary_embedding(call: Call, number: int) -> Any:
    _, cos, sin, *positions = call.inputs
    return _probe(call, number) if number else call.run([call.gradient, cos, -sin, *positions])[0]


def _einsum(call: Call, number: int) -> Any:
    operands, result = call.settings["equation"].split("->")
    axes = operands.split(",")
    return np.einsum(f"{result},{axes[1 - number]}->{axes[number]}", call.gradient, call.inputs[1 - number])


def _attention(call: Call) -> list[Array]:
    """Return the gradients of the queries, the keys and the values."""
    settings = call.settings
    tokens = call.tokens
    heads, kv_heads = settings["q_num_heads"], settings["kv_num_heads"]
    # Each is [kv_heads, the heads that share one, tokens, head_dim or keys].
    queries, keys, values, of_result = (
        x.reshape(tokens, kv_heads, count // kv_heads, -1).transpose(1, 2, 0, 3)
        for x, count in zip((*call.inputs[:3], call.gradient), (heads, kv_heads, kv_heads, heads), strict=True)
    )
    scores = attention(settings, call.inputs, [slice(0, tokens)], with_scores=True)[3]
    scores = scores.reshape(kv_heads, -1, tokens, tokens)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    of_scores = of_result @ values.swapaxes(2, 3)
    of_scores -= (of_scores * weights).sum(axis=-1, keepdims=True)
    of_scores *= weights
    if len(call.gradients) > 3 and call.gradients[3] is not None:  # sinks read the scores
        of_scores += call.gradients[3].reshape(scores.shape)
    if softcap := settings.get("softcap"):
        of_scores *= 1 - np.square(np.maximum(scores / softcap, -1))
    of_scores *= settings.get("scale", queries.shape[-1] ** -0.5)
    of_keys = (of_scores.swapaxes(2, 3) @ queries).sum(axis=1, keepdims=True)
    of_values = (weights.swapaxes(2, 3) @ of_result).sum(axis=1, keepdims=True)
    pairs = zip((of_scores @ keys, of_keys, of_values), call.inputs, strict=False)
    return [gradient.transpose(2, 0, 1, 3).reshape(x.shape) for gradient, x in pairs]


def _log_sum_exp(call: Call, _: int) -> Any:
    """Sinks take it along the last axis."""
    x = call.inputs[0]
    total, gradient = (array.reshape(*x.shape[:-1], 1) for array in (call.outputs[0], call.gradient))
    return gradient * np.exp(x - total)


_RULES: dict[str, Callable[[Call, int], Any]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(MOVING, _moving),
    **dict.fromkeys(RESHAPING, lambda call, number: call.gradient.reshape(call.inputs[number].shape)),
    "Add": lambda call, _: call.gradient,
    "Mul": lambda call, number: call.gradient * call.inputs[1 - number],
    "Sigmoid": lambda call, _: call.gradient * call.outputs[0] * (1 - call.outputs[0]),
    "Tanh": lambda call, _: call.gradient * (1 - np.square(call.outputs[0])),
    "RMSNormalization": _normalization,
    "LayerNormalization": _normalization,
    "RotaryEmbedding": _rotary_embedding,
    "Einsum": _einsum,
    "ReduceLogSumExp": _log_sum_exp,
}
