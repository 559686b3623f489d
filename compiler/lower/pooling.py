"""Lower what only a graph with one row for each text has: attention within whole texts, and its pooling."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from precast.compiler.lower.context import Node
from precast.compiler.lower.rules import read_heads
from precast.quantize.pooling import find_pooling
from precast.runtime.errors import ModelError
from precast.targets import ops


def find_rules(graph: ir.Graph) -> dict[ir.Node, Callable[[Node], None]]:
    """Return the rule for the graph's pooling, and for each `Attention` with no past. Other graphs have none."""
    if (pooling := find_pooling(graph)) is None:
        return {}
    whole = [node for node in graph if node.op_type == "Attention" and not any(node.inputs[3:])]
    return {**dict.fromkeys(whole, _attention), pooling.node: partial(_pool, mode=pooling.mode)}


def check_pooled(calls: list[ops.Op]) -> None:
    """Refuse a program whose steps could not give each text its row."""
    place, pool = next((i, op) for i, op in enumerate(calls) if isinstance(op, ops.Pool))
    pooled = {output for op in calls[place:] for output in op.outputs}
    read = {x for op in calls[place + 1 :] for x in ops.inputs(op) if isinstance(x, ops.Rows | ops.Indices)}
    if not read <= pooled or not any(map(ops.mixes_tokens, calls[:place])):
        raise ModelError("The graph should attend, then pool, and then use only the pooled row. Use `precast export`.")
    needs_whole_texts = pool.mode != "lasttoken" or {ops.LENGTHS, ops.TOKEN_TYPES} & {*ops.operands(tuple(calls))}
    if needs_whole_texts and any(map(ops.is_stateful, calls)):
        raise ModelError("A graph with a past can pool only its last token, and has no token types. Drop its past.")


def _pool(node: Node, mode: str) -> None:
    x = node.flat(0)
    node.require(node.attribute("keepdims", 1), "it should keep its axes")
    node.emit([x.width], lambda outputs: ops.Pool(outputs, x, mode=mode))


def _attention(node: Node) -> None:
    query, key, value = (node.flat(i) for i in range(3))
    _, head_dim = read_heads(node)
    scale = node.attribute("scale", head_dim**-0.5)
    before, after = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    after = 0 if node.attribute("is_causal", 0) else after
    before, after = [size if 0 <= size < node.context.max_context else None for size in (before, after)]
    node.emit(
        [query.width], lambda outputs: ops.AttendWhole(outputs, query, key, value, head_dim, scale, before, after)
    )
