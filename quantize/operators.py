"""A canonical graph's operators in NumPy, in whichever float type their inputs have.

Sequences lie end to end along the token axis, each from its start. Most operators are ONNX's own reference. Those here
mix tokens, or are slow there, or round to float32 there.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from precast.quantize import recurrent

Array = NDArray[Any]
Settings = dict[str, Any]  # a node's attributes


def run_operator(node: ir.Node, inputs: Sequence[Any], sequences: Sequence[slice], dtype: type) -> list[Any]:
    """Return a node's outputs. An input is None if it is left out or is a past, and so is an output for the future."""
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    if node.op_type == "Attention":
        return attention(settings, inputs, sequences, with_scores=len(node.outputs) > 3)
    if recurrent.is_recurrent(node):
        past = node.inputs[-1]
        assert past is not None and past.shape is not None
        mix = functools.partial(_RECURRENCES[node.op_type], settings, past.shape[1:])
        results = [mix(*(x[0, own] if x.ndim == 3 else x for x in inputs[:-1])) for own in sequences]
        return [np.concatenate(results)[None], None]
    if node.op_type == "Cast" and ir.DataType(settings["to"]).is_floating_point():
        return [inputs[0].astype(dtype)]
    if node.domain == "" and node.op_type in _BY_TOKEN:
        return [_BY_TOKEN[node.op_type](settings, *inputs)]
    return run_reference(node, {f"input{i}": x for i, x in enumerate(inputs) if x is not None})


def run_reference(node: ir.Node, feeds: dict[str, Array]) -> list[Array]:
    """Compute a node with ONNX's reference implementation. Its inputs are fed as `input0`, `input1` and so on."""
    # A node with no inputs may hold a weight, which the cache would keep in memory.
    make = _evaluator if node.inputs else _evaluator.__wrapped__
    return [np.asarray(result) for result in make(*node_signature(node)).run(None, feeds)]


def node_signature(node: ir.Node) -> tuple[bytes, int]:
    """Return the node without its names, which makes one layer's the same as the next's, and its opset."""
    inputs = ["" if x is None else f"input{i}" for i, x in enumerate(node.inputs)]
    outputs = [f"output{i}" for i in range(len(node.outputs))]
    attributes = map(ir.serde.serialize_attribute, node.attributes.values())
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=inputs, output=outputs, attribute=attributes)
    assert node.graph is not None
    return proto.SerializeToString(), node.graph.opset_imports[""]


@functools.lru_cache(maxsize=256)
def _evaluator(node: bytes, opset: int) -> ReferenceEvaluator:
    """Return what runs a node, as a graph of its own: given a bare node, ONNX would take the newest opset."""
    proto = onnx.NodeProto.FromString(node)
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
    return ReferenceEvaluator(onnx.GraphProto(node=[proto], output=outputs), opsets={"": opset})


def _float32(settings: Settings, name: str, default: float) -> float:
    """Return an attribute as a file would hold it, so that saving a graph changes nothing."""
    return float(np.float32(settings.get(name, default)))


def _sigmoid(x: Array) -> Any:
    result = np.exp(-x)
    result += 1
    return np.reciprocal(result, out=result)


def _erf(x: Array) -> Any:
    """NumPy has no error function. This is Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of it."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.copysign(1 - series * np.exp(-x * x), x)


def _gelu(settings: Settings, x: Array) -> Any:
    if settings.get("approximate") == "tanh":
        return x * _sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
    return x * (1 + _erf(x * math.sqrt(0.5))) / 2


def _normalize(settings: Settings, x: Array, scale: Array, bias: Array | None = None, *, centred: bool = False) -> Any:
    axes = tuple(range(settings.get("axis", -1) % x.ndim, x.ndim))
    if centred:
        x = x - x.mean(axes, keepdims=True)
    scaled = x / np.sqrt(np.square(x).mean(axes, keepdims=True) + _float32(settings, "epsilon", 1e-5)) * scale
    return scaled if bias is None else scaled + bias


def _scatter(settings: Settings, data: Array, indices: Array, updates: Array) -> Array:
    result = data.copy()
    np.put_along_axis(result, indices, updates, settings.get("axis", 0))
    return result


_BY_TOKEN: dict[str, Callable[..., Array]] = {
    "Sigmoid": lambda _, x: _sigmoid(x),
    "Erf": lambda _, x: _erf(x),
    "Gelu": _gelu,
    "RMSNormalization": _normalize,
    "LayerNormalization": functools.partial(_normalize, centred=True),
    "GatherElements": lambda settings, x, indices: np.take_along_axis(x, indices, settings.get("axis", 0)),
    "ScatterElements": _scatter,
}


def attention(settings: Settings, inputs: Sequence[Any], sequences: Sequence[slice], *, with_scores: bool) -> list[Any]:
    """Return the result, and the masked scores as [1, heads, tokens, keys] if sinks read them."""
    heads, kv_heads = settings["q_num_heads"], settings["kv_num_heads"]
    tokens = inputs[0].shape[1]
    # Each is [kv_heads, the heads that share one, tokens, head_dim].
    queries, keys, values = (
        x.reshape(tokens, kv_heads, count // kv_heads, -1).transpose(1, 2, 0, 3)
        for x, count in zip(inputs, (heads, kv_heads, kv_heads), strict=False)
    )
    scale = _float32(settings, "scale", queries.shape[-1] ** -0.5)
    softcap = _float32(settings, "softcap", 0)
    left = settings.get("left_window_size", -1)
    right = 0 if settings.get("is_causal") else settings.get("right_window_size", -1)
    longest = max(own.stop - own.start for own in sequences)
    back = np.subtract.outer(np.arange(longest), np.arange(longest))
    hidden = ((back > left) & (left >= 0)) | ((-back > right) & (right >= 0))
    mask = np.where(hidden, -np.inf, 0).astype(queries.dtype)
    result = np.empty((tokens, heads * values.shape[-1]), queries.dtype)
    kept = np.full((1, heads, tokens, longest), -np.inf, queries.dtype) if with_scores else None
    for own in sequences:
        length = own.stop - own.start
        scores = (queries[:, :, own] * scale) @ keys[:, :, own].swapaxes(2, 3)
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        scores += mask[:length, :length]
        if kept is not None:
            kept[0, :, own, :length] = scores.reshape(heads, length, length)
        scores -= scores.max(axis=-1, keepdims=True)
        np.exp(scores, out=scores)
        mixed = scores @ values[:, :, own] / scores.sum(axis=-1, keepdims=True)
        result[own] = mixed.transpose(2, 0, 1, 3).reshape(length, -1)
    return [result[None], None, None, kept]


def _convolve(_: Settings, __: Sequence[int], x: Array, weight: Array, bias: Array) -> Any:
    padded = np.pad(x, [(len(weight) - 1, 0), (0, 0)])
    return sum((padded[tap : tap + len(x)] * row for tap, row in enumerate(weight)), bias)


def _scan(settings: Settings, shape: Sequence[int], *inputs: Array, delta_rule: bool) -> Any:
    """Run one sequence through `GatedDeltaRule` or `SelectiveScan`, whose state has this shape."""
    packed, gate, dt, beta_or_skip, dt_bias, rate, scale = inputs
    tokens, size = gate.shape
    heads, key_dim, value_dim = shape
    if delta_rule:
        values = packed[:, -size:]
        queries, keys = np.split(packed[:, :-size], 2, axis=1)
    else:
        values = packed[:, :size]
        keys, queries = np.split(packed[:, size:], 2, axis=1)
    queries, keys = (x.reshape(tokens, -1, 1, key_dim)[:, list(settings["key_heads"])] for x in (queries, keys))
    values = values.reshape(tokens, heads, 1, value_dim)
    steps = np.logaddexp(0, dt + dt_bias)[:, :, None, None]
    decays = np.exp(steps * rate[:, None, None])
    gains = _sigmoid(beta_or_skip)[:, :, None, None] if delta_rule else steps
    if delta_rule:
        queries, keys = (x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + 1e-6) for x in (queries, keys))
        queries /= math.sqrt(key_dim)
    state = np.zeros((heads, key_dim, value_dim), gate.dtype)
    results = np.empty_like(values)
    for t in range(tokens):
        state *= decays[t]
        state += keys[t].swapaxes(1, 2) * (gains[t] * (values[t] - keys[t] @ state if delta_rule else values[t]))
        results[t] = queries[t] @ state

    def normalized(x: Array) -> Any:
        return _normalize({"epsilon": settings["epsilon"]}, x.reshape(tokens, *scale.shape), scale).reshape(tokens, -1)

    gating = gate * _sigmoid(gate)
    if delta_rule:
        return normalized(results) * gating
    return normalized((results + values * beta_or_skip[:, None, None]).reshape(tokens, size) * gating)


_RECURRENCES: dict[str, Callable[..., Array]] = {
    recurrent.CAUSAL_CONV: _convolve,
    recurrent.GATED_DELTA_RULE: functools.partial(_scan, delta_rule=True),
    recurrent.SELECTIVE_SCAN: functools.partial(_scan, delta_rule=False),
}
