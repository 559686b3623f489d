"""The rules for an encoder that makes one row of a text's tokens itself, as a classifier does."""

import numpy as np

from precast.compiler.frontend.onnx.patterns import Match, Pattern
from precast.compiler.frontend.onnx.rewriter import Rewriter, Rule
from precast.compiler.frontend.onnx.view import Arrangement, Features, View

LEAST_LENGTH = 1e-12


def first_token(graph: Rewriter, whole: View, kept: View) -> View:
    """Return what is `kept` of a view, as a pooled row if it is the first token's alone."""
    width = whole.source.width
    if (
        graph.interface.pasts
        or graph.writer.is_ids(whole.source)
        or not kept.labels.max() < width <= whole.labels.max()
    ):
        return kept
    return View(graph.writer.pool(whole.source, "cls"), kept.labels)


def _mean(graph: Rewriter, match: Match) -> View | None:
    """Rewrite a mean over the tokens, which may be spelled as the sum of those in the mask over their number."""
    probe = graph.probe
    ones, count = (match.bound.get(name) for name in ("mask", "count"))
    shape = probe.shape(match["x"])
    if (
        graph.interface.pasts
        or graph.is_activation(ones)
        or graph.is_activation(count)
        or shape[:-1] != (1, probe.count)
    ):
        return None
    if probe.shape(match.value) not in ((1, shape[-1]), (1, 1, shape[-1])):
        return None
    if ones and count and not ((probe.value(ones) == 1).all() and (probe.value(count) == probe.count).all()):
        return None
    x = graph.view(match["x"])
    pooled = graph.writer.pool(graph.features(Arrangement(x, shape[-1]), x), "mean")
    return View(pooled, np.arange(pooled.width).reshape(probe.shape(match.value)))


def _unit_length(graph: Rewriter, match: Match) -> View | None:
    """Rewrite `torch.nn.functional.normalize` as an RMS norm."""
    x = graph.view(match["x"])
    rows = Arrangement(x, size := x.labels.shape[-1])
    if rows.runs != 1 or graph.probe.shape(match["ReduceL2"]) != (*x.labels.shape[:-1], 1):
        return None
    scale = np.full(size, size**-0.5)
    value = graph.writer.op("RMSNormalization", graph.features(rows, x).value, scale, epsilon=LEAST_LENGTH**2 / size)
    return rows.view(Features(value, size))


_LENGTH: Pattern = ("Clip", ("ReduceL2", "x"))

RULES: list[tuple[Pattern, Rule]] = [
    (("Div", ("ReduceSum", ("Mul", "x", "mask")), "count"), _mean),
    (("ReduceMean", "x"), _mean),
    (("Div", "x", ("Expand", _LENGTH)), _unit_length),
    (("Div", "x", _LENGTH), _unit_length),
]
