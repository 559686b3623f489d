"""The ONNX operators that have tuned kernels, each with the rule that lowers it."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from precast.compiler.graph.fold import evaluate
from precast.compiler.lower import generic, routing
from precast.compiler.lower.context import Activation, Node
from precast.quantize.constants import constant_shape
from precast.targets import ops
from precast.targets.ops import Apply, Epilogue

EMBEDDED = {"input_ids": ops.TOKENS, "position_ids": ops.POSITIONS, "token_type_ids": ops.TOKEN_TYPES}


def _gather(node: Node) -> None:
    if node.is_activation(0):
        generic.lower(node)
        return
    by_position = node.is_graph_input(1, "position_ids")
    max_context = node.context.max_context
    ids = next((ids for name, ids in EMBEDDED.items() if node.is_graph_input(1, name)), None)
    if ids is None or node.attribute("axis", 0) != 0:
        raise node.refuse("it should embed input_ids or position_ids")
    table = node.matrix(0, transposed=False)
    node.require(
        not by_position or table.outputs >= max_context, f"its table should have {max_context} or more positions"
    )
    node.emit([table.inputs], lambda outputs: ops.Embed(outputs, table, ids))


def _matmul(node: Node) -> None:
    x = node.flat(0)
    matrix = node.matrix(1, transposed=True)
    node.require(x.width == matrix.inputs, f"it multiplies {x.width} features by a matrix of {matrix.inputs} rows")
    rows = node.context.input_for(x, matrix)
    node.emit([matrix.outputs], lambda outputs: ops.Linear(outputs, rows, (matrix,)))


def _normalization(node: Node) -> None:
    x = node.activation(0)
    centred = node.onnx.op_type == "LayerNormalization"
    node.attribute("stash_type")  # sums are always float32
    shape = x.shape[node.feature_axis(node.attribute("axis", -1), len(x.shape)) :]
    norm = ops.Norm(node.broadcast(1, shape), node.attribute("epsilon", 1e-5))
    bias = None if node.input(2) is None else node.broadcast(2, shape)
    node.emit(x.shape, lambda outputs: ops.Normalize(outputs, x.rows, norm, centred, bias))


def _layer_normalization(node: Node) -> None:
    """Lower a LayerNorm, generically if its scale or bias is computed or varies along other axes."""
    rank = len(node.activation(0).shape)
    first = node.feature_axis(node.attribute("axis", -1), rank)
    given = [i for i in (1, 2) if node.input(i) is not None]
    usual = all(not node.is_activation(i) and math.prod(node.feature_shape(i, rank)[:first]) == 1 for i in given)
    if usual:
        _normalization(node)
    else:
        generic.lower(node)


def _rotary_embedding(node: Node) -> None:
    x = node.flat(0)
    heads = node.attribute("num_heads", 0)
    node.require(heads > 0 and x.width % heads == 0, "num_heads should divide its features")
    rotary_dim = node.attribute("rotary_embedding_dim", 0) or x.width // heads
    node.require(
        rotary_dim % 2 == 0 and rotary_dim <= x.width // heads, "it should rotate an even number of a head's features"
    )
    cos, sin = (_rotary_operand(node, number, rotary_dim // 2) for number in (1, 2))
    rotary = ops.Rotary(cos, sin, x.width // heads, bool(node.attribute("interleaved", 0)))
    node.emit([x.width], lambda outputs: ops.Rotate(outputs, x, rotary))


def _rotary_operand(node: Node, number: int, pairs: int) -> ops.Rows | ops.Array:
    """Return RoPE's cosines or sines: an activation, or else a table that the positions index."""
    if node.input(3) is None:
        node.require(node.flat(number).width == pairs, f"input {number} should have {pairs} features")
        return node.flat(number)
    node.require(node.is_graph_input(3, "position_ids"), "its positions should be the graph's position_ids")
    shape = constant_shape(node.constant(number))
    max_context = node.context.max_context
    fits = len(shape) == 2 and shape[0] >= max_context and shape[1] == pairs
    node.require(fits, f"its tables should be [{max_context} or more, {pairs}], not {list(shape)}")
    return node.context.constants.array(node.constant(number))


def read_heads(node: Node) -> tuple[int, int]:
    """Return an `Attention` node's number of KV heads and their size, which must fit its three inputs."""
    query, key, value = (node.flat(i) for i in range(3))
    heads = node.attribute("q_num_heads", 0)
    kv_heads = node.attribute("kv_num_heads", 0)
    node.require(heads > 0 and kv_heads > 0 and heads % kv_heads == 0, "kv_num_heads should divide q_num_heads")
    head_dim = query.width // heads
    same_size = query.width == heads * head_dim and key.width == value.width == kv_heads * head_dim
    node.require(same_size, "its queries, keys and values should have one head size")
    node.attribute("softmax_precision")  # always float32
    return kv_heads, head_dim


def _attention(node: Node) -> None:
    query, key, value = (node.flat(i) for i in range(3))
    node.require(
        node.attribute("is_causal") == 1 and node.attribute("right_window_size", -1) <= 0, "it should be causal"
    )
    node.require(node.input(3) is None and node.input(6) is None, "it should have no mask")
    node.require(_has_one_past(node), "it should have a past of its own, or share its keys and values too")
    kv_heads, head_dim = read_heads(node)
    window = node.attribute("left_window_size", -1)
    scale = node.attribute("scale", head_dim**-0.5)
    softcap = node.attribute("softcap", 0.0) or None
    # Only plain attention that has its cache to itself can store a key that is also the value once.
    is_plain = window < 0 and not softcap and len(node.onnx.outputs) < 4
    latent = key == value and kv_heads == 1 and is_plain and all(len(x.uses()) == 1 for x in node.onnx.inputs[4:6] if x)
    dtype = "float16" if latent and node.context.kv_dtype == "k16v8" else node.context.kv_dtype  # it has only keys
    own = ops.Cache(f"cache{len(node.context.ops)}", kv_heads, head_dim, dtype, latent)
    cache = node.context.caches.setdefault(node.input(4), own)
    keys, values = (key, value) if cache is own else (None, None)
    node.emit(
        [query.width],
        lambda outputs: ops.Attend(
            outputs, query, keys, values, cache, scale, softcap, window if window >= 0 else None
        ),
    )


def _has_one_past(node: Node) -> bool:
    """Return whether only attention to this node's very keys and values uses its past, which is then one cache."""

    def cached(attention: ir.Node) -> tuple[object, ...]:
        inputs = attention.inputs
        return attention.op_type, *inputs[1:3], *inputs[4:6], attention.attributes.get_int("kv_num_heads")

    past = {x for i in (4, 5) if (x := node.input(i)) is not None and node.is_graph_input(i)}
    return len(past) == 2 and all(cached(user) == cached(node.onnx) for x in past for user in x.consumers())


def _reshape(node: Node) -> None:
    x = node.activation(0)
    target = node.integers(1) or []
    keeps_tokens = len(target) > 2 and target[:2] == [0, 0] and not node.attribute("allowzero", 0)
    node.require(keeps_tokens, "its shape should start [0, 0] and so leave the batch and token axes alone")
    try:
        shape = np.empty(x.shape, bool).reshape([size or x.shape[i] for i, size in enumerate(target[2:])]).shape
    except (ValueError, IndexError):
        raise node.refuse(f"{list(x.shape)} features do not fit {target[2:]}") from None
    node.alias(Activation(x.rows, shape))


def _identity(node: Node) -> None:
    node.alias(node.activation(0))


def _cast(node: Node) -> None:
    node.attribute("saturate")
    node.require(node.attribute("to") == ir.DataType.FLOAT, "activations should stay float32")
    _identity(node)


def _elementwise(make: Callable[..., Epilogue]) -> Callable[[Node], None]:
    """Return the rule for an operator whose expression is `make(node, *arguments)`."""

    def rule(node: Node) -> None:
        numbers = range(len(node.onnx.inputs))
        shapes = {node.activation(i).shape for i in numbers if node.is_activation(i)}
        shape = generic.broadcast_shape(node)
        if shapes != {shape}:
            generic.lower(node)
            return
        arguments = [node.activation(i).rows if node.is_activation(i) else _operand(node, i, shape) for i in numbers]
        epilogue = make(node, *arguments)
        node.emit(shape, lambda outputs: ops.Map(outputs, epilogue))

    return rule


def _operand(node: Node, number: int, shape: tuple[int, ...]) -> Epilogue:
    if math.prod(constant_shape(node.constant(number))) == 1:
        return float(evaluate(node.constant(number)).item())
    return node.broadcast(number, shape)


def _apply(function: str, *arguments: Epilogue) -> Epilogue:
    return Apply(function, arguments)


def _same_name(node: Node, first: Epilogue, *rest: Epilogue) -> Epilogue:
    """Apply the function that has the operator's name, folding it over any further inputs."""
    if node.onnx.op_type in ("Sigmoid", "Tanh", "Erf"):
        return _apply(node.onnx.op_type, first)
    for argument in rest:
        first = _apply(node.onnx.op_type, first, argument)
    return first


def _tanh_gelu(x: Epilogue) -> Epilogue:
    """Return GELU's tanh approximation, using the identity (1 + tanh(u)) / 2 = sigmoid(2u)."""
    slope = 2 * math.sqrt(2 / math.pi)
    inner = _apply("Mul", x, _apply("Add", _apply("Mul", _apply("Mul", x, x), 0.044715 * slope), slope))
    return _apply("Mul", x, _apply("Sigmoid", inner))


def _gelu(node: Node, x: Epilogue) -> Epilogue:
    if node.attribute("approximate") == "tanh":
        return _tanh_gelu(x)
    return _apply("Mul", x, _apply("Add", _apply("Mul", _apply("Erf", _apply("Mul", x, math.sqrt(0.5))), 0.5), 0.5))


RULES: dict[str, Callable[[Node], None]] = {
    **dict.fromkeys(generic.OPERATORS, generic.lower),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Max", "Min", "Sigmoid", "Tanh", "Erf"), _elementwise(_same_name)),
    "Neg": _elementwise(lambda node, x: _apply("Mul", x, -1.0)),
    "Relu": _elementwise(lambda node, x: _apply("Max", 0.0, x)),
    "Gelu": _elementwise(_gelu),
    "Gather": _gather,
    "MatMul": _matmul,
    "RMSNormalization": _normalization,
    "LayerNormalization": _layer_normalization,
    "RotaryEmbedding": _rotary_embedding,
    "Attention": _attention,
    "TopK": routing.check_top_k,
    "Softmax": routing.softmax,
    "ScatterElements": routing.scatter_elements,
    "Reshape": _reshape,
    "Identity": _identity,
    "Cast": _cast,
}
"""The rule for each operator of ONNX's default domain."""
