"""Attention, as primitive nodes or as an operator, with its mask read as a window."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.onnx.patterns import Match, Pattern, find
from precast.compiler.frontend.onnx.probe import Probe
from precast.compiler.frontend.onnx.rewriter import Rewriter
from precast.compiler.frontend.onnx.rotary import Rotation, cached_table, require_positions
from precast.compiler.frontend.onnx.view import MixedTokensError, View
from precast.runtime.errors import ModelError

MASKED = -9e3  # exporters mask a score by adding -10,000 or less


@dataclass(frozen=True)
class Scoring:
    """What happens between the product of queries and keys, and the softmax."""

    scale: float = 1.0  # 0 stands for the usual one, as in ONNX Runtime's operators
    softcap: float = 0.0
    masks: tuple[tuple[ir.Value, bool], ...] = ()  # a bias, or a condition and the value of it that lets a key through
    causal: bool = False
    window: int = -1  # earlier keys that a query sees, or all if negative, as in `left_window_size`
    ahead: int = -1  # the same for later keys, in an encoder

    def visible(self, match: Match, probe: Probe) -> NDArray[np.bool_]:
        """Return which keys each query sees, as [..., queries, keys]."""
        distance = probe.positions[:, None] - np.arange(probe.past + probe.count)
        later = (distance < 0) & ((-distance <= self.ahead) | (self.ahead < 0)) & (not self.causal)
        visible = _band(probe, self.window) | later
        for value, passes in self.masks:
            match.require(value not in probe.activations, "its mask should not depend on the tokens")
            mask = probe.value(value)
            visible = visible & (mask == passes if mask.dtype == bool else mask > MASKED)
        return visible


def from_primitives(graph: Rewriter, match: Match) -> View | None:
    """Rewrite a softmax times values as attention, by following the softmax back to the queries and keys."""
    scores, scoring = _read_scoring(graph, match["scores"])
    product = next(find(("MatMul", "queries", "keys"), scores), None)
    softmax = match["Softmax"].producer()
    rank = len(graph.probe.shape(scores))
    if product is None or softmax is None or softmax.attributes.get_int("axis", -1) not in (-1, 3) or rank != 4:
        return None
    operands = []
    for value in (product["queries"], product["keys"]):
        while (step := _step_back(graph, value, scoring)) and step[1] == replace(scoring, scale=step[1].scale):
            value, scoring = step
        operands.append(value)
    scoring = _read_masks(graph, match, scoring)
    queries, keys, values = map(graph.view, (*operands, match["values"]))
    return _attend(graph, match, [queries, keys.moved(keys.labels.swapaxes(2, 3)), values], scoring)


def from_standard(graph: Rewriter, match: Match) -> View:
    """Rewrite ONNX's `Attention`, as `torch.onnx.export` writes it from opset 23."""
    scoring = _read_masks(graph, match, _standard_scoring(match))
    qkv = [graph.view(match[name]) for name in ("queries", "keys", "values")]
    if flat := qkv[0].labels.ndim == 3:
        heads = (match.attribute(f"{kind}_num_heads") for kind in ("q", "kv", "kv"))
        qkv = [x.split_heads(count) for x, count in zip(qkv, heads, strict=True)]
    result = _attend(graph, match, qkv, scoring, (4, 5))
    return result.merge_heads() if flat else result


def from_multi_head(graph: Rewriter, match: Match) -> View:
    """Rewrite ONNX Runtime's `MultiHeadAttention`, which its builder writes where it cannot write the grouped one."""
    match.require(not (match.optional(3) or match.optional(4)), "it should have no bias and no padding mask")
    masks = ((mask, True),) if (mask := match.optional(5)) else ()
    causal = bool(match.attribute("unidirectional", 0))
    scoring = _read_masks(graph, match, Scoring(match.attribute("scale", 0), masks=masks, causal=causal))
    qkv = [graph.view(match[name]) for name in ("queries", "keys", "values")]
    qkv = [x.split_heads(match.attribute("num_heads")) if x.labels.ndim == 3 else x for x in qkv]
    return _attend(graph, match, qkv, scoring, (6, 7)).merge_heads()


def from_grouped(graph: Rewriter, match: Match) -> View:
    """Rewrite ONNX Runtime's `GroupQueryAttention`, which may take its three inputs as one and rotate them too."""
    heads = match.attribute("num_heads")
    kv_heads = match.attribute("kv_num_heads")
    match.require(not any(match.node.inputs[10:]), "it has a bias, a sink, a norm or a quantized cache")
    if (key := match.optional(1)) and (value := match.optional(2)):
        qkv = [
            graph.view(match["queries"]).split_heads(heads),
            *(graph.view(x).split_heads(kv_heads) for x in (key, value)),
        ]
    else:
        packed = graph.view(match["queries"]).split_heads(heads + 2 * kv_heads)
        qkv = [packed.moved(part) for part in np.split(packed.labels, [heads, heads + kv_heads], axis=1)]
    head_dim = qkv[0].labels.shape[-1]
    if match.attribute("do_rotary", 0):
        if positions := match.optional(9):
            require_positions(graph, match, positions)
        cos, sin = (cached_table(graph, match, match.optional(i)) for i in (7, 8))
        interleaved = bool(match.attribute("rotary_interleaved", 0))
        qkv[:2] = [Rotation(x, head_dim, (cos, sin), interleaved).apply(graph) for x in qkv[:2]]
    seen = match.attribute("local_window_size", -1)  # with the token itself
    scoring = Scoring(match.attribute("scale", 0), match.attribute("softcap", 0), window=seen - 1)
    return _attend(graph, match, qkv, scoring, (3, 4)).merge_heads()


def append_to_past(graph: Rewriter, match: Match) -> View | None:
    """Rewrite a `Concat` of a past and new keys or values. A traced cache puts an empty tensor before it."""
    parts = [x for x in match.node.inputs if x and graph.is_activation(x)]
    if len(parts) != 2 or not (past := _past_behind(graph, parts[0])):
        return None
    return _append(graph, past, graph.view(parts[1]))


def require_encoder(graph: Rewriter) -> None:
    """Refuse a graph with no KV cache unless it is an encoder, which its first mask tells."""
    causal = False
    for node in graph.interface.nodes:
        match = Match(node.outputs[0], node, {})
        if node.op_type == "Softmax" and (scores := node.inputs[0]):
            causal = not _read_scoring(graph, scores)[1].visible(match, graph.probe)[..., 0, -1].any()
        elif (node.domain, node.op_type) == ("", "Attention"):
            causal = not _standard_scoring(match).visible(match, graph.probe)[..., 0, -1].any()
        elif node.op_type.endswith("Attention"):
            causal = node.op_type == "GroupQueryAttention" or match.attribute("unidirectional", 0)
        else:
            continue
        break
    if causal:
        raise ModelError(
            "The graph has no inputs for past keys and values, which is how Precast finds its cache. Export it again "
            "with them: `optimum-cli export onnx --task text-generation-with-past`."
        )
    if length := graph.interface.length:
        raise ModelError(
            f"The graph's input_ids has a fixed length of {length}. Export it again with that axis dynamic: "
            "`optimum-cli export onnx`."
        )


def _read_scoring(graph: Rewriter, scores: ir.Value) -> tuple[ir.Value, Scoring]:
    """Return the product that a softmax's input starts from, and what is done to that product."""
    scoring = Scoring()
    while step := _step_back(graph, scores, scoring):
        scores, scoring = step
    return scores, scoring


def _standard_scoring(match: Match) -> Scoring:
    return Scoring(
        scale=match.attribute("scale", 0),
        softcap=match.attribute("softcap", 0),
        masks=((mask, True),) if (mask := match.optional(3)) else (),
        causal=bool(match.attribute("is_causal", 0)),
        window=match.attribute("left_window_size", -1),
        ahead=match.attribute("right_window_size", -1),
    )


def _past_behind(graph: Rewriter, value: ir.Value) -> ir.Value | None:
    while (node := value.producer()) and node.op_type in ("Cast", "Identity", "Concat"):
        value, *others = (x for x in node.inputs if x and graph.is_activation(x))
        if others:
            return None
    return value if value in graph.interface.pasts else None


def _append(graph: Rewriter, past: ir.Value | None, new: View) -> View:
    return replace(new, past=_past_behind(graph, past)) if past else new


def _attend(graph: Rewriter, match: Match, inputs: list[View], scoring: Scoring, past_at: tuple[int, ...] = ()) -> View:
    """Write attention. Inputs and result are [1, heads, tokens, head_dim]; keys and values may repeat their heads.

    An operator that can append to a past itself takes it as the inputs numbered `past_at`.
    """
    queries, keys, values = inputs
    if past_at:
        keys, values = (_append(graph, match.optional(i), x) for i, x in zip(past_at, (keys, values), strict=True))
    pasts = [x.past for x in (keys, values) if x.past]
    writer = graph.writer
    probe = graph.probe
    has_own = len({*pasts} - writer.pasts.keys()) == 2
    match.require(has_own or not graph.interface.pasts, "its keys and values should each have a past of their own")
    qkv = []
    tokens = np.arange(probe.count)
    for x in (queries, keys, values):
        match.require(x.labels.ndim == 4 and x.labels.shape[2] == len(tokens), "it should attend over every token")
        features = x.labels[0] - tokens[:, None] * x.source.width  # [heads, tokens, head size]
        if (features != features[:, :1]).any() or features.min() < 0 or features.max() >= x.source.width:
            raise MixedTokensError
        repeats = len(features) // len(np.unique(features[:, 0, 0]))
        distinct = features[::repeats, 0]
        in_runs = np.array_equal(distinct.repeat(repeats, 0), features[:, 0])
        match.require(in_runs, "heads that share keys should be next to each other")
        qkv.append(writer.select(x.source, distinct.ravel()))
    _, heads, _, head_dim = queries.labels.shape
    match.require(values.labels.shape[-1] == head_dim, "its queries, keys and values should have one head size")
    usual = not scoring.scale or math.isclose(scoring.scale, head_dim**-0.5, rel_tol=1e-6)
    attributes = {} if usual else {"scale": float(scoring.scale)}
    attributes |= {"softcap": float(scoring.softcap)} if scoring.softcap else {}
    attributes |= {"left_window_size": scoring.window} if scoring.window >= 0 else {}
    attributes |= {"right_window_size": scoring.ahead} if scoring.ahead >= 0 else {}
    result = writer.attend(qkv, pasts, head_dim, **attributes)
    return View(result, np.arange(probe.count * result.width).reshape(1, probe.count, -1)).split_heads(heads)


def _read_masks(graph: Rewriter, match: Match, scoring: Scoring) -> Scoring:
    """Return the scoring with its masks read as a window: the keys that the context's last token sees."""
    visible = scoring.visible(match, graph.last_probe)
    seen = int(visible[..., -1, :].sum(axis=-1).max())
    for mask in (graph.probe.value(value) for value, _ in scoring.masks):
        plain = mask.dtype == bool or not mask[mask > MASKED].any()
        match.require(plain, "its scores have a bias, such as ALiBi's, which the kernels do not add")
    if not graph.interface.pasts:
        count = graph.last_probe.count
        before, after = (x - 1 if x < count else -1 for x in (seen, int(visible[..., 0, :].sum(axis=-1).max())))
        for probe in (graph.probe, graph.last_probe):
            banded = (scoring.visible(match, probe) == _band(probe, before) | _band(probe, after).T).all()
            match.require(banded, "its mask should hide only padding, or the keys outside a window")
        return replace(scoring, window=before, ahead=after)
    window = seen - 1 if seen < graph.context else -1
    for probe in (graph.probe, graph.last_probe):
        causal = (scoring.visible(match, probe) == _band(probe, window)).all()
        match.require(causal, "its mask should be causal, with or without a sliding window")
    return replace(scoring, window=window, ahead=-1)


def _band(probe: Probe, window: int) -> NDArray[np.bool_]:
    distance = probe.positions[:, None] - np.arange(probe.past + probe.count)
    return (distance >= 0) & ((distance <= window) | (window < 0))


def _step_back(graph: Rewriter, value: ir.Value, scoring: Scoring) -> tuple[ir.Value, Scoring] | None:
    """Return the scores before the node that gives `value`, and the scoring with that node in it."""
    for pattern, step in _STEPS.items():
        for match in find(pattern, value):
            if [name for name in ("x", "by", "fill") if graph.is_activation(match.bound.get(name))] == ["x"]:
                number = graph.scalar(match.bound.get("fill") or match.bound.get("by") or match["x"])
                if changed := step(scoring, match, number):
                    return match["x"], changed
    return None


def _masked(passes: bool) -> Callable[[Scoring, Match, float | None], Scoring | None]:
    def step(scoring: Scoring, match: Match, fill: float | None) -> Scoring | None:
        hides = "fill" not in match.bound or (fill is not None and fill <= MASKED)
        return replace(scoring, masks=(*scoring.masks, (match["by"], passes))) if hides else None

    return step


_STEPS: dict[Pattern, Callable[[Scoring, Match, float | None], Scoring | None]] = {
    ("Mul", "x", "by"): lambda scoring, _, by: replace(scoring, scale=scoring.scale * by) if by else None,
    ("Div", "x", "by"): lambda scoring, _, by: replace(scoring, scale=scoring.scale / by) if by else None,
    ("Tanh", "x"): lambda scoring, *_: None if scoring.softcap else replace(scoring, softcap=scoring.scale),
    ("Add", "x", "by"): _masked(True),
    ("Where", "by", "x", "fill"): _masked(True),
    ("Where", "by", "fill", "x"): _masked(False),
}
"""Going backwards, the scale so far is the cap when a `Tanh` is met, since the cap's two factors cancel."""
