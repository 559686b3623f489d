"""The recurrent blocks that ONNX has no operator for, as functions whose bodies are standard ONNX.

Each takes its state before the tokens as its last input, and gives the state after them as its second output.
ONNX Runtime runs the bodies. Lowering knows the functions by name, so a change to a body needs a new name.
"""

import functools
from collections.abc import Iterable

import onnx
import onnx_ir as ir

DOMAIN = "precast"
VERSION = 1
CAUSAL_CONV = "CausalConv"
GATED_DELTA_RULE = "GatedDeltaRule"
SELECTIVE_SCAN = "SelectiveScan"

_GATE_INPUTS = {GATED_DELTA_RULE: ("dt", "beta"), SELECTIVE_SCAN: ("dt",)}
_HEADER = f'<domain: "{DOMAIN}", opset_import: ["" : 25]>'
_MATRICES = "float[?, ?, ?, ?]"  # one for each sequence and head; ONNX Runtime needs the rank of a loop's outputs

# x [batch, tokens, channels]; weight [taps, channels], the last tap being the token's own; bias [channels];
# past [batch, taps - 1, channels], the inputs before the first token.
_CAUSAL_CONV = f"""{_HEADER}
{CAUSAL_CONV} <channels> (x, weight, bias, past) => (y, present) {{
    second_axis = Constant <value_ints = [1]> ()
    joined = Concat <axis = 1> (past, x)
    by_channel = Transpose <perm = [0, 2, 1]> (joined)
    taps = Transpose <perm = [1, 0]> (weight)
    filters = Unsqueeze (taps, second_axis)
    convolved = Conv <group: int = @channels> (by_channel, filters, bias)
    y = Transpose <perm = [0, 2, 1]> (convolved)
    start = Shape <start = 1, end = 2> (x)
    end = Shape <start = 1, end = 2> (joined)
    present = Slice (joined, start, end, second_axis)
}}"""

# What both scans share. packed [batch, tokens, features] holds the queries, keys and values end to end;
# gate [batch, tokens, heads * value_dim]; dt [batch, tokens, heads]; dt_bias and rate [heads];
# scale [groups, features in a group]; past [batch, heads, key_dim, value_dim]. `key_heads` names each head's key head.
_SIZES = """
    two = Constant <value_ints = [2]> ()
    last_axis = Constant <value_ints = [-1]> ()
    matrix_axes = Constant <value_ints = [3, 4]> ()
    leading = Constant <value_ints = [0, 0]> ()
    rows = Constant <value_ints = [0, 0, -1, 1]> ()
    key_of_head = Constant <value_ints: ints = @key_heads> ()
    packed_size = Shape <start = 2> (packed)
    value_size = Shape <start = 2> (gate)
    rest = Sub (packed_size, value_size)
    key_size = Div (rest, two)
    key_dim = Shape <start = 2, end = 3> (past)
    value_dim = Shape <start = 3> (past)
    key_shape = Concat <axis = 0> (rows, key_dim)
    value_shape = Concat <axis = 0> (rows, value_dim)
    flat_shape = Concat <axis = 0> (leading, value_size)
    scale_shape = Shape (scale)
    group_shape = Concat <axis = 0> (leading, scale_shape)
"""
_HEADS = """
    own_queries = Reshape (flat_queries, key_shape)
    own_keys = Reshape (flat_keys, key_shape)
    queries = Gather <axis = 2> (own_queries, key_of_head)
    keys = Gather <axis = 2> (own_keys, key_of_head)
    values = Reshape (flat_values, value_shape)
    biased = Add (dt, dt_bias)
    steps = Softplus (biased)
    log_decays = Mul (steps, rate)
    flat_decays = Exp (log_decays)
    decays = Unsqueeze (flat_decays, matrix_axes)
    gate_sigmoid = Sigmoid (gate)
    gate_silu = Mul (gate, gate_sigmoid)
"""
_NORM = """
    groups = Reshape (unnormalized, group_shape)
    squares = Mul (groups, groups)
    mean = ReduceMean (squares, last_axis)
    norm_epsilon = Constant <value_float: float = @epsilon> ()
    padded_mean = Add (mean, norm_epsilon)
    rms = Sqrt (padded_mean)
    unit = Div (groups, rms)
    scaled = Mul (unit, scale)
"""

_GATED_DELTA_RULE = f"""{_HEADER}
{GATED_DELTA_RULE} <key_heads, epsilon> (packed, gate, dt, beta, dt_bias, rate, scale, past) => (y, present) {{
    {_SIZES}
    sizes = Concat <axis = 0> (key_size, key_size, value_size)
    flat_queries, flat_keys, flat_values = Split <axis = 2> (packed, sizes)
    {_HEADS}
    length_epsilon = Constant <value_float = 0.000001> ()
    key_squares = ReduceSumSquare (keys, last_axis)
    padded_key_squares = Add (key_squares, length_epsilon)
    key_lengths = Sqrt (padded_key_squares)
    unit_keys = Div (keys, key_lengths)
    query_squares = ReduceSumSquare (queries, last_axis)
    padded_query_squares = Add (query_squares, length_epsilon)
    float_key_dim = Cast <to = 1> (key_dim)
    widened = Mul (padded_query_squares, float_key_dim)
    query_lengths = Sqrt (widened)
    short_queries = Div (queries, query_lengths)
    flat_gains = Sigmoid (beta)
    gains = Unsqueeze (flat_gains, matrix_axes)
    present, unnormalized = Scan <
        num_scan_inputs = 5, scan_input_axes = [1, 1, 1, 1, 1], scan_output_axes = [1],
        body = token (state, query, key, value, decay, gain) => ({_MATRICES} next, {_MATRICES} result) {{
            decayed = Mul (state, decay)
            recalled = MatMul (key, decayed)
            error = Sub (value, recalled)
            delta = Mul (error, gain)
            column = Transpose <perm = [0, 1, 3, 2]> (key)
            update = Mul (column, delta)
            next = Add (decayed, update)
            result = MatMul (query, next)
        }}
    > (past, short_queries, unit_keys, values, decays, gains)
    {_NORM}
    normalized = Reshape (scaled, flat_shape)
    y = Mul (normalized, gate_silu)
}}"""

# In Mamba's terms the values are x, the keys B, the queries C, `rate` is A, and `skip` [heads] is D.
_SELECTIVE_SCAN = f"""{_HEADER}
{SELECTIVE_SCAN} <key_heads, epsilon> (packed, gate, dt, skip, dt_bias, rate, scale, past) => (y, present) {{
    {_SIZES}
    sizes = Concat <axis = 0> (value_size, key_size, key_size)
    flat_values, flat_keys, flat_queries = Split <axis = 2> (packed, sizes)
    {_HEADS}
    gains = Unsqueeze (steps, matrix_axes)
    deltas = Mul (values, gains)
    present, scanned = Scan <
        num_scan_inputs = 4, scan_input_axes = [1, 1, 1, 1], scan_output_axes = [1],
        body = token (state, query, key, delta, decay) => ({_MATRICES} next, {_MATRICES} result) {{
            decayed = Mul (state, decay)
            column = Transpose <perm = [0, 1, 3, 2]> (key)
            update = Mul (column, delta)
            next = Add (decayed, update)
            result = MatMul (query, next)
        }}
    > (past, queries, keys, deltas, decays)
    skip_shape = Constant <value_ints = [-1, 1, 1]> ()
    skips = Reshape (skip, skip_shape)
    skipped = Mul (values, skips)
    summed = Add (scanned, skipped)
    flat_sums = Reshape (summed, flat_shape)
    unnormalized = Mul (flat_sums, gate_silu)
    {_NORM}
    y = Reshape (scaled, flat_shape)
}}"""

_SOURCES = {CAUSAL_CONV: _CAUSAL_CONV, GATED_DELTA_RULE: _GATED_DELTA_RULE, SELECTIVE_SCAN: _SELECTIVE_SCAN}


@functools.cache
def definition(name: str) -> onnx.FunctionProto:
    """Return the function of this name."""
    return onnx.parser.parse_function(_SOURCES[name])


def is_recurrent(node: ir.Node) -> bool:
    """Whether a node calls one of these functions."""
    return node.domain == DOMAIN and node.op_type in _SOURCES


def is_unedited(function: ir.Function) -> bool:
    """Whether a graph's function is one of these, with the body that it has here."""
    if function.domain != DOMAIN or function.name not in _SOURCES:
        return False
    ours = ir.serde.deserialize_function(definition(function.name))
    return _arithmetic(function) == _arithmetic(ours)


def sets_gate(value: ir.Value) -> bool:
    """Whether a value, with or without a bias, sets how fast a state decays or how strongly it is written."""
    for node, number in value.uses():
        if is_recurrent(node) and definition(node.op_type).input[number] in _GATE_INPUTS.get(node.op_type, ()):
            return True
        adds_bias = node.op_type == "Add" and any(x is not None and x.const_value is not None for x in node.inputs)
        if adds_bias and sets_gate(node.outputs[0]):
            return True
    return False


def without_past(node: ir.Node) -> list[onnx.NodeProto]:
    """Return nodes that make the call from a state of zeros, which is how a sequence starts."""
    call = ir.serde.serialize_node(node)
    past = node.inputs[-1]
    assert past is not None and past.shape is not None
    batch, sizes, shape = (f"{past.name}/{part}" for part in ("batch", "sizes", "shape"))
    make_node = onnx.helper.make_node
    return [
        make_node("Shape", [call.input[0]], [batch], end=1),
        make_node("Constant", [], [sizes], value_ints=past.shape[1:]),
        make_node("Concat", [batch, sizes], [shape], axis=0),
        make_node("ConstantOfShape", [shape], [call.input[-1]]),
        call,
    ]


def _arithmetic(function: ir.Function) -> list[object]:
    """Return what a function computes, without the nodes' names and the types that tools add."""

    def names(values: Iterable[ir.Value | None]) -> list[str | None]:
        return [None if value is None else value.name for value in values]

    parts: list[object] = []
    for graph in (function.graph, *function.subgraphs()):
        parts += [names(graph.inputs), names(graph.outputs)]
        for node in graph:
            plain = [x for x in node.attributes.values() if x.type != ir.AttributeType.GRAPH]
            settings = {x.name: (x.ref_attr_name, str(x.value)) for x in plain}
            parts.append((node.op_identifier(), names(node.inputs), names(node.outputs), settings))
    return parts
