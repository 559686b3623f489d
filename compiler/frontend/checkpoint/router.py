"""An MoE's router: from each token's logits to a weight for each expert, which is zero outside the top k."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.checkpoint.builder import GraphBuilder

EXCLUDED = -1e30  # added to the scores of the groups that a token does not keep


@dataclass(frozen=True, kw_only=True)
class SigmoidScores:
    """Scores each expert on its own, as DeepSeek-V3 does."""

    selection_bias: str | None = None  # the tensor that is added to the scores to choose experts, not to weight them
    groups: int = 1  # runs of experts, each scored by the sum of its best two
    top_groups: int = 1  # the experts are chosen from this many of those
    epsilon: float = 1e-20  # added to the sum that normalizes the weights


def route_by_softmax(graph: GraphBuilder, name: str, logits: ir.Value, top_k: int, *, normalized: bool) -> ir.Value:
    """Weight the top k by a softmax: over those alone if `normalized`, and else over all the experts."""
    ranked = logits if normalized else graph.op(f"{name}.probs", "Softmax", logits)
    values, indices = graph.top_k(f"{name}.top_k", ranked, top_k)
    probs = graph.op(f"{name}.probs", "Softmax", values) if normalized else values
    return graph.op(f"{name}.routing", "ScatterElements", graph.scale(logits, 0), indices, probs, axis=-1)


def route_by_sigmoid(
    graph: GraphBuilder,
    name: str,
    logits: ir.Value,
    num_experts: int,
    top_k: int,
    options: SigmoidScores,
    *,
    normalized: bool,
) -> ir.Value:
    """Weight the top k by their sigmoids, which are divided by their sum if `normalized`."""
    ranked = scores = graph.op(f"{name}.scores", "Sigmoid", logits)
    if options.selection_bias:
        bias = graph.vector(f"{name}.{options.selection_bias}", num_experts)
        ranked = graph.op(f"{name}.biased_scores", "Add", scores, bias)
    if options.top_groups < options.groups:
        ranked = _keep_top_groups(graph, f"{name}.groups", ranked, num_experts, options)
    _, indices = graph.top_k(f"{name}.top_k", ranked, top_k)
    probs = graph.op(f"{name}.top_scores", "GatherElements", scores, indices, axis=-1)
    if normalized:
        total = _add(graph, f"{name}.denominator", _sum(graph, f"{name}.total", probs), options.epsilon)
        probs = graph.op(f"{name}.probs", "Div", probs, total)
    return graph.op(f"{name}.routing", "ScatterElements", graph.scale(scores, 0), indices, probs, axis=-1)


def _keep_top_groups(
    graph: GraphBuilder, name: str, scores: ir.Value, num_experts: int, options: SigmoidScores
) -> ir.Value:
    """Add `EXCLUDED` to the scores of every expert outside the best groups."""
    by_group = graph.reshape(scores, options.groups, num_experts // options.groups)
    best_two, _ = graph.top_k(f"{name}.best_two", by_group, 2)
    group_scores = _sum(graph, f"{name}.scores", best_two)  # [groups, 1]
    kept_scores, kept = graph.top_k(f"{name}.top_k", group_scores, options.top_groups, axis=-2)
    excluded = _add(graph, f"{name}.excluded", graph.scale(group_scores, 0), EXCLUDED)
    mask = graph.op(f"{name}.mask", "ScatterElements", excluded, kept, graph.scale(kept_scores, 0), axis=-2)
    return graph.reshape(graph.op(f"{name}.masked", "Add", by_group, mask), num_experts)


def _sum(graph: GraphBuilder, name: str, x: ir.Value) -> ir.Value:
    return graph.op(name, "ReduceSum", x, graph.constant(f"{name}.axes", np.array([-1], np.int64)))


def _add(graph: GraphBuilder, name: str, x: ir.Value, number: float) -> ir.Value:
    return graph.op(name, "Add", x, graph.constant(f"{name}.addend", np.array(number, np.float32)))
