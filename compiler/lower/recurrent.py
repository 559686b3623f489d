"""The rules that lower the functions of `quantize/recurrent.py`, by name."""

from collections.abc import Callable

from precast.compiler.lower.context import Node
from precast.quantize.constants import constant_shape
from precast.quantize.recurrent import CAUSAL_CONV, GATED_DELTA_RULE, SELECTIVE_SCAN
from precast.targets import ops
from precast.targets.layout.tiling import ceil_div

MAX_TAPS = 64  # the kernels unroll them
MAX_KEY_DIM = 512  # a strip of the state lives on a CPU thread's stack, or in a GPU block's registers


def _causal_conv(node: Node) -> None:
    x = node.flat(0)
    past = _past_shape(node, 3)
    node.require(len(past) == 2 and past[1] == x.width, f"its past should be [batch, taps - 1, {x.width}]")
    node.require(past[0] < MAX_TAPS, f"it should have at most {MAX_TAPS} taps")
    node.require(node.attribute("channels") == x.width, f"channels should be {x.width}")
    weight = _array(node, 1, (past[0] + 1, x.width))
    bias = _array(node, 2, (x.width,))
    state = _new_state(node, past)
    node.emit([x.width], lambda outputs: ops.Convolve(outputs, x, weight, bias, state, weight))


def _scan(node: Node) -> None:
    packed, gate, dt = (node.flat(i) for i in range(3))
    heads = dt.width
    past = _past_shape(node, 7)
    fits = len(past) == 3 and past[0] == heads and heads * past[2] == gate.width
    node.require(fits, f"its past should be [batch, {heads}, key_dim, value_dim], with {gate.width} values in all")
    _, key_dim, value_dim = past
    node.require(
        key_dim % ops.STATE_ROW_PARTS == 0 and key_dim <= MAX_KEY_DIM,
        f"a key should have a multiple of {ops.STATE_ROW_PARTS} features, up to {MAX_KEY_DIM}",
    )
    key_heads, left_over = divmod(packed.width - gate.width, 2 * key_dim)
    node.require(key_heads > 0 and not left_over and heads % key_heads == 0, "its key heads should divide its heads")
    order = list(node.attribute("key_heads", ()))
    tiled = order != [head // (heads // key_heads) for head in range(heads)]
    node.require(
        not tiled or order == [head % key_heads for head in range(heads)],
        "key_heads should give each key head to a run of heads, or take the key heads in turn",
    )
    beta = node.flat(3) if node.onnx.op_type == GATED_DELTA_RULE else None
    node.require(beta is None or beta.width == heads, f"input 3 should have {heads} features")
    skip = None if beta else _array(node, 3, (heads,))
    dt_bias, rate = (_array(node, number, (heads,)) for number in (4, 5))
    groups = constant_shape(node.constant(6))
    node.require(len(groups) == 2 and groups[0] * groups[1] == gate.width, "its scale should be [groups, features]")
    scale = _array(node, 6, groups)
    epsilon = node.attribute("epsilon")
    node.require(isinstance(epsilon, float), "it should have an epsilon")
    state = _new_state(node, (heads * ceil_div(value_dim, ops.STATE_STRIP), key_dim, ops.STATE_STRIP))
    node.emit(
        [gate.width],
        lambda outputs: ops.Scan(outputs, packed, gate, dt, beta, skip, dt_bias, rate, scale, epsilon, state, tiled),
    )


def _past_shape(node: Node, number: int) -> tuple[int, ...]:
    """Return the shape of one sequence's state, which must be an input of the graph that nothing else reads."""
    past = node.input(number)
    if past is None or past.shape is None or not node.is_graph_input(number) or len(past.uses()) > 1:
        raise node.refuse("it should have a past of its own")
    sizes = tuple(size for size in past.shape[1:] if isinstance(size, int) and size > 0)
    node.require(len(sizes) == len(past.shape) - 1, "its past should have a fixed shape after the batch axis")
    return sizes


def _array(node: Node, number: int, shape: tuple[int, ...]) -> ops.Array:
    node.require(constant_shape(node.constant(number)) == shape, f"input {number} should be {list(shape)}")
    return node.context.constants.array(node.constant(number))


def _new_state(node: Node, shape: tuple[int, ...]) -> ops.RecurrentState:
    return ops.RecurrentState(f"state{len(node.context.ops)}", shape)


FUNCTION_RULES: dict[str, Callable[[Node], None]] = {
    CAUSAL_CONV: _causal_conv,
    GATED_DELTA_RULE: _scan,
    SELECTIVE_SCAN: _scan,
}
"""The rule for each function of Precast's own domain."""
