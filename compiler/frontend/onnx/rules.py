"""The table of patterns, and the rules for those that treat each token by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.onnx import attention, pooling, rotary
from precast.compiler.frontend.onnx.matrices import read_blocks, read_matrix
from precast.compiler.frontend.onnx.patterns import Match, Pattern
from precast.compiler.frontend.onnx.rewriter import MOVES, Rewriter, Rule
from precast.compiler.frontend.onnx.view import Arrangement, Features, Indices, MixedTokensError, View
from precast.compiler.frontend.onnx.writer import Writer
from precast.compiler.graph.foreign_weights import Conversion
from precast.quantize.constants import is_constant

Operand = View | NDArray[Any] | None
Input = Features | NDArray[Any] | None

ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Neg", "Abs", "Sign", "Ceil", "Floor", "Clip", "Reciprocal"),
    *("Pow", "Sqrt", "Exp", "Log", "Sin", "Cos", "Erf", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "Elu", "Gelu"),
    *("Softplus", "Softsign"),
)
PROJECTIONS = ("MatMul", "Gemm", "MatMulNBits")


def _move(graph: Rewriter, match: Match) -> View | None:
    if any(map(graph.is_activation, match.node.inputs[1:])):
        return None
    x = graph.view(match["x"])
    given = match.optional(0)
    assert given is not None
    return pooling.first_token(graph, x, x.moved(graph.probe.run(match.node, {given: x.labels})[match.value]))


def _cast_tokens(graph: Rewriter, match: Match) -> View | None:
    return x if graph.writer.is_ids((x := graph.view(match["x"])).source) else None


def _concatenate(graph: Rewriter, match: Match) -> View:
    views = [graph.view(x) for x in match.node.inputs if x and np.prod(graph.probe.shape(x))]
    return graph.writer.join(views, match.attribute("axis")) if views[1:] else views[0]


def _embed(graph: Rewriter, match: Match) -> View | None:
    if graph.is_activation(match["table"]):
        return None
    tokens = graph.view(match["tokens"])
    axis = match.attribute("axis", match.attribute("gather_axis", 0))
    match.require(graph.writer.is_ids(tokens.source) and axis == 0, "it should embed input_ids")
    if match.node.domain:
        shape = graph.probe.shape(match["table"])[0], graph.probe.shape(match.value)[-1]
        rows = graph.writer.embed(read_blocks(match, match["table"], shape), tokens.source)
    else:
        rows = graph.writer.embed(read_matrix(match, match["table"], transposed=False), tokens.source)
    return View(rows, tokens.labels[..., None] * rows.width + np.arange(rows.width))


def _matmul(graph: Rewriter, match: Match) -> View:
    attends = graph.is_activation(match["weights"])
    match.require(not attends, "it multiplies two activations, and not as attention with a softmax over keys does")
    match.require(not match.attribute("transA", 0) and match.attribute("alpha", 1) == 1, "it should be a plain product")
    matrix = read_matrix(match, match["weights"], transposed=not match.attribute("transB", 0))
    match.require(match.attribute("beta", 1) == 1, "it should add its bias as it is")
    return _project(graph, match, matrix, match.optional(2))


def _matmul_blocks(graph: Rewriter, match: Match) -> View:
    match.require(match.optional(4) is None, "its inputs should be grouped in order, with no g_idx")
    match.require(not match.attribute("weight_prepacked", 0), "its weights should not be packed for CUDA")
    matrix = read_blocks(match, match["weights"], (match.attribute("N"), match.attribute("K")))
    return _project(graph, match, matrix, match.optional(5))


def _project(graph: Rewriter, match: Match, matrix: Conversion, bias: ir.Value | None) -> View:
    x = graph.view(match["x"])
    rows = Arrangement(x, matrix.weight.shape[1])
    match.require(rows.runs == 1, "it should take all of a token's features at once")
    return _plus(graph, match, rows.view(graph.writer.project(graph.features(rows, x), matrix)), bias)


def _plus(graph: Rewriter, match: Match, x: View, other: ir.Value | None) -> View:
    return _combine(graph, "Add", [x, _operand(graph, match, other)]) if other else x


def _operand(graph: Rewriter, match: Match, value: ir.Value | None) -> Operand:
    """Return an operand as a view or as a constant. Numbers that depend on the position come from a table."""
    if value is None:
        return None
    if graph.is_activation(value):
        return graph.view(value)
    array = graph.probe.value(value)
    steady = is_constant(value) or array.size == 1 or array.shape == graph.last_probe.shape(value)
    return array.astype(np.float32) if steady else graph.looked_up(match, value)


def _elementwise(graph: Rewriter, match: Match) -> View:
    attributes = {name: attribute.value for name, attribute in match.node.attributes.items()}
    return _combine(graph, match.node.op_type, [_operand(graph, match, x) for x in match.node.inputs], **attributes)


def _combine(graph: Rewriter, op_type: str, operands: Sequence[Operand], **attributes: Any) -> View:
    """Apply an element-wise operator."""
    writer = graph.writer
    views = [x for x in operands if isinstance(x, View)]
    shape = np.broadcast_shapes(*((x.labels if isinstance(x, View) else x).shape for x in operands if x is not None))
    largest = max(views, key=lambda view: view.labels.size)
    order = Arrangement(largest.moved(np.broadcast_to(largest.labels, shape)))

    def arranged(x: Operand) -> Input:
        if isinstance(x, View):
            return graph.features(order, x)
        if x is None or x.size == 1:
            return x if x is None else x.reshape(())
        if ((rows := order.by_token(x)) != rows[0]).any():
            raise MixedTokensError
        return rows[:1].ravel()

    inputs = [arranged(x) for x in operands]
    return order.view(_apply(writer, op_type, inputs, order.runs, attributes))


def _apply(writer: Writer, op_type: str, inputs: Sequence[Input], width: int, attributes: dict[str, Any]) -> Features:
    """Write an element-wise node. One that follows a fused projection, such as its bias, can be split with it."""

    def part(x: Input, some: Indices) -> Input:
        if isinstance(x, Features):
            return writer.select(x, some)
        return x if x is None or x.ndim == 0 else x[some]

    def take(some: Indices) -> Features:
        return _apply(writer, op_type, [part(x, some) for x in inputs], len(some), attributes)

    computed = [x for x in inputs if isinstance(x, Features)]
    value = writer.op(op_type, *(x.value if isinstance(x, Features) else x for x in inputs), **attributes)
    return Features(value, width, take if len(computed) == 1 and computed[0].take else None)


def _power(factors: int) -> Rule:
    """Return a rule that writes a power as products, which fuse into the matmul before them as `Pow` does not."""

    def rule(graph: Rewriter, match: Match) -> View:
        product = x = graph.view(match["x"])
        for _ in range(factors - 1):
            product = _combine(graph, "Mul", [product, x])
        return product

    return rule


def _fast_gelu(graph: Rewriter, match: Match) -> View:
    x = _plus(graph, match, graph.view(match["x"]), match.optional(1))
    return _combine(graph, "Gelu", [x], approximate="tanh")


def _quick_gelu(graph: Rewriter, match: Match) -> View:
    x = graph.view(match["x"])
    steep = _combine(graph, "Mul", [x, np.array(match.attribute("alpha", 1.702))])
    return _combine(graph, "Mul", [x, _combine(graph, "Sigmoid", [steep])])


def _along_last_axis(graph: Rewriter, x: View, op_type: str, *constants: NDArray[Any], **attributes: Any) -> View:
    """Apply an operator to each run of features, such as a head."""
    writer = graph.writer
    runs = Arrangement(x, x.labels.shape[-1])
    whole = graph.features(runs, x)
    value = whole.value if runs.runs == 1 else writer.op("Reshape", whole.value, np.array([0, 0, runs.runs, -1]))
    value = writer.op(op_type, value, *constants, **attributes)
    value = value if runs.runs == 1 else writer.op("Reshape", value, np.array([0, 0, -1]))
    return runs.view(Features(value, runs.runs if op_type.startswith("Reduce") else whole.width))


def _keeps_all_but_last_axis(graph: Rewriter, reduced: ir.Value, x: ir.Value) -> bool:
    return graph.probe.shape(reduced) == (*graph.probe.shape(x)[:-1], 1)


def _reduce(graph: Rewriter, match: Match) -> View:
    match.require(_keeps_all_but_last_axis(graph, match.value, match["x"]), "it should reduce only the last axis")
    return _along_last_axis(graph, graph.view(match["x"]), match.node.op_type, np.array([-1]))


def _norm(graph: Rewriter, x: View, centred: bool, epsilon: float, *constants: ir.Value | None) -> View | None:
    """Write a norm whose scale and bias are `constants`, or return None unless those are constant vectors."""
    size = x.labels.shape[-1]
    arrays = []
    for value, missing in zip(constants, (1, 0), strict=False):
        if graph.is_activation(value):
            return None
        array = np.array(missing) if value is None else graph.probe.value(value)
        if array.size != (array.shape or [1])[-1]:
            return None
        arrays.append(np.broadcast_to(array.ravel(), size).astype(np.float32))
    return _along_last_axis(graph, x, "LayerNormalization" if centred else "RMSNormalization", *arrays, epsilon=epsilon)


def _spelled_norm(graph: Rewriter, match: Match) -> View | None:
    epsilon = graph.scalar(match["epsilon"])
    centred = "Sub" in match.bound
    if epsilon is None or not _keeps_all_but_last_axis(graph, match["ReduceMean"], match["x"]):
        return None
    constants = [match.bound.get(name) for name in (("scale", "bias") if centred else ("scale",))]
    return _norm(graph, graph.view(match["x"]), centred, epsilon, *constants)


def _norm_operator(graph: Rewriter, match: Match) -> View | None:
    x = graph.view(match["x"])
    centred = match.node.op_type == "LayerNormalization"
    match.require(match.attribute("axis", -1) in (-1, x.labels.ndim - 1), "it should normalize the last axis")
    match.require(match.value.index() == 0, "only its first output should be used")
    return _norm(graph, x, centred, match.attribute("epsilon", 1e-5), *match.node.inputs[1:3])


def _skip_norm(graph: Rewriter, match: Match) -> View | None:
    """Rewrite a residual and a norm in one node, whose fourth output is the sum."""
    centred = match.node.op_type == "SkipLayerNormalization"
    outputs = match.node.outputs
    match.require(match.value.index() in (0, 3), "only its first and fourth outputs should be used")
    if match.value.index() == 0 and len(outputs) > 3:
        x = graph.view(outputs[3])
    else:
        added = _plus(graph, match, graph.view(match["added"]), match.optional(4 if centred else 3))
        x = _combine(graph, "Add", [graph.view(match["x"]), added])
    constants = match.node.inputs[2 : 4 if centred else 3]
    return x if match.value.index() else _norm(graph, x, centred, match.attribute("epsilon", 1e-12), *constants)


def _unit_lengths(x: Pattern) -> list[Pattern]:
    """Return the patterns that divide by a root mean square."""
    means = [("Add", ("ReduceMean", square), "epsilon") for square in (("Pow", x, 2.0), ("Mul", x, x))]
    inverses = [
        y for mean in means for y in (("Reciprocal", ("Sqrt", mean)), ("Div", 1.0, ("Sqrt", mean)), ("Pow", mean, -0.5))
    ]
    return [*(("Mul", x, inverse) for inverse in inverses), *(("Div", x, ("Sqrt", mean)) for mean in means)]


_CENTRED: Pattern = ("Sub", "x", ("ReduceMean", "x"))
_SOFTMAX: Pattern = ("Softmax", "scores")

RULES: list[tuple[Pattern, Rule]] = [
    (("MatMul", _SOFTMAX, "values"), attention.from_primitives),
    (("MatMul", ("Where", ("IsNaN", _SOFTMAX), 0.0, _SOFTMAX), "values"), attention.from_primitives),
    (("Attention", "queries", "keys", "values"), attention.from_standard),
    (("MultiHeadAttention", "queries", "keys", "values"), attention.from_multi_head),
    (("GroupQueryAttention", "queries"), attention.from_grouped),
    (("Concat",), attention.append_to_past),
    *((pattern, rotary.rotate) for pattern in rotary.ROTATIONS),
    (("Concat", "turned", "rest"), rotary.rotate_partly),
    *((("Add", ("Mul", unit, "scale"), "bias"), _spelled_norm) for unit in _unit_lengths(_CENTRED)),
    *((("Mul", unit, "scale"), _spelled_norm) for unit in _unit_lengths("x")),
    *((unit, _spelled_norm) for unit in _unit_lengths("x")),
    *(((f"{kind}Normalization", "x"), _norm_operator) for kind in ("RMS", "SimplifiedLayer", "Layer")),
    *(((f"Skip{kind}Normalization", "x", "added"), _skip_norm) for kind in ("SimplifiedLayer", "Layer")),
    *pooling.RULES,
    (("Gather", "table", "tokens"), _embed),
    (("GatherBlockQuantized", "table", "tokens", "scales"), _embed),
    (("MatMul", "x", "weights"), _matmul),
    (("Gemm", "x", "weights"), _matmul),
    (("MatMulNBits", "x", "weights", "scales"), _matmul_blocks),
    (("Pow", "x", 2.0), _power(2)),
    (("Pow", "x", 3.0), _power(3)),
    (("FastGelu", "x"), _fast_gelu),
    (("QuickGelu", "x"), _quick_gelu),
    *(((name, "x"), _reduce) for name in ("ReduceMean", "ReduceSum", "ReduceMax")),
    *(((name,), _elementwise) for name in ELEMENTWISE),
    *(((name, "x"), _move) for name in MOVES),
    (("Concat",), _concatenate),
    (("Cast", "x"), _cast_tokens),
]
"""For each operator, the first rule that takes a match wins, so larger patterns come first."""
