"""Rotary position embedding, as primitive nodes or as either of the two operators of that name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.onnx.patterns import Match, Pattern, find, uncast
from precast.compiler.frontend.onnx.rewriter import MOVES, Rewriter
from precast.compiler.frontend.onnx.sinusoids import Sinusoids, find_sinusoids
from precast.compiler.frontend.onnx.view import Arrangement, Features, View
from precast.quantize.constants import is_constant


@dataclass(frozen=True)
class Rotation:
    """RoPE, applied to the first features of each head of `x`."""

    x: View
    head_dim: int
    angles: Sinusoids | tuple[NDArray[Any], NDArray[Any]]  # or tables of cosines and sines, [positions, pairs]
    interleaved: bool

    def apply(self, graph: Rewriter) -> View:
        heads = Arrangement(self.x, self.head_dim)
        writer = graph.writer
        x = graph.features(heads, self.x)
        attributes = {"num_heads": heads.runs, "interleaved": 1} if self.interleaved else {"num_heads": heads.runs}
        if isinstance(self.angles, Sinusoids):
            pairs = len(self.angles.frequencies)
            inputs = writer.sinusoids(self.angles.frequencies, self.angles.attention_factor)
        else:
            pairs = self.angles[0].shape[1]
            inputs = [*map(writer.table, self.angles), writer.positions]
        if 2 * pairs < self.head_dim:
            attributes["rotary_embedding_dim"] = 2 * pairs
        return heads.view(Features(writer.op("RotaryEmbedding", x.value, *inputs, **attributes), x.width))


def rotate(graph: Rewriter, match: Match) -> View | None:
    """Rewrite any of the patterns in `ROTATIONS`."""
    rotation = _read(graph, match.value)
    return rotation.apply(graph) if rotation else None


def rotate_partly(graph: Rewriter, match: Match) -> View | None:
    """Rewrite partial RoPE, where each head is cut in two and joined again once one part has been rotated."""
    if len(match.node.inputs) != 2 or not (rotation := _read(graph, match["turned"])):
        return None
    rest = graph.view(match["rest"])
    if rest.source is not rotation.x.source or match.attribute("axis") not in (-1, rest.labels.ndim - 1):
        return None
    x = graph.writer.join([rotation.x, rest], -1)
    return replace(rotation, x=x, head_dim=x.labels.shape[-1]).apply(graph)


def cached_table(graph: Rewriter, match: Match, table: ir.Value | None) -> NDArray[Any]:
    """Return an operator's table of every position. Some graphs choose it by the length of the sequence."""
    match.require(table is not None and not graph.is_activation(table), "it should have tables of cosines and sines")
    assert table is not None
    if is_constant(table):
        return graph.probe.value(table)
    short, long = (probe.value(table)[: graph.context] for probe in (graph.probe, graph.last_probe))
    graph.require_steady(match, short, long[: len(short)])
    return long


def require_positions(graph: Rewriter, match: Match, positions: ir.Value) -> None:
    found = None if graph.is_activation(positions) else graph.probe.value(positions).ravel().tolist()
    match.require(found == graph.probe.positions.tolist(), "its positions should count the tokens from 0")


def _read(graph: Rewriter, value: ir.Value) -> Rotation | None:
    found = (read(graph, match) for pattern, read in ROTATIONS.items() for match in find(pattern, value))
    return next(filter(None, found), None)


def _from_operator(graph: Rewriter, match: Match) -> Rotation:
    positions, cos, sin = (match.optional(i) for i in ((1, 2, 3) if match.node.domain else (3, 1, 2)))
    assert cos is not None and sin is not None
    if positions:
        require_positions(graph, match, positions)
    x = graph.view(match["x"])
    heads = match.attribute("num_heads", 0)
    match.require(not graph.is_activation(cos) and not graph.is_activation(sin), "its angles should go by position")
    head_dim = x.labels.shape[-1]
    columns = graph.probe.shape(cos)[-1]
    if x.labels.ndim == 3:
        head_dim = head_dim // heads if heads else 2 * columns
    pairs = (match.attribute("rotary_embedding_dim", 0) or head_dim) // 2
    interleaved = bool(match.attribute("interleaved", 0))
    if not positions and (found := find_sinusoids(graph, cos, sin, np.arange(pairs))):
        return Rotation(x, head_dim, found, interleaved)
    tables = [cached_table(graph, match, x) if positions else graph.by_position(match, x) for x in (cos, sin)]
    return Rotation(x, head_dim, (tables[0][:, :pairs], tables[1][:, :pairs]), interleaved)


def _from_primitives(graph: Rewriter, match: Match) -> Rotation | None:
    if [graph.is_activation(match[name]) for name in ("x", "swapped", "cos", "sin")] != [True, True, False, False]:
        return None
    shape = graph.probe.shape(match["x"])
    marks = 1 + np.arange(np.prod(shape)).reshape(shape)
    if shape[-1] % 2 or (swapped := _follow(graph, match["swapped"], match["x"], marks)) is None:
        return None
    for interleaved in (False, True):
        first, second = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else _halves(shape[-1])
        if np.array_equal(swapped[first], -marks[second]) and np.array_equal(swapped[second], marks[first]):
            pair_of = np.arange(shape[-1]) // 2 if interleaved else np.arange(shape[-1]) % (shape[-1] // 2)
            if found := find_sinusoids(graph, match["cos"], match["sin"], pair_of):
                return Rotation(graph.view(match["x"]), shape[-1], found, interleaved)
            cos, sin = (graph.by_position(match, match[name]) for name in ("cos", "sin"))
            if cos.shape[1] == shape[-1] and all(np.array_equal(x[first], x[second]) for x in (cos, sin)):
                return Rotation(graph.view(match["x"]), shape[-1], (cos[first], sin[first]), interleaved)
    return None


def _halves(size: int) -> tuple[Any, Any]:
    return np.s_[..., : size // 2], np.s_[..., size // 2 :]


def _follow(graph: Rewriter, value: ir.Value, start: ir.Value, marks: NDArray[Any]) -> NDArray[Any] | None:
    """Return `value` when `start` is `marks`, or None unless the nodes between only move and negate numbers."""
    if uncast(value) is start:
        return marks
    node = (value := uncast(value)).producer()
    if node is None or node.op_type not in (*MOVES, "Concat", "Neg"):
        return None
    given = {}
    for x in filter(None, node.inputs):
        if graph.is_activation(x):
            if (array := _follow(graph, x, start, marks)) is None:
                return None
            given[x] = array
    return graph.probe.run(node, given)[value]


ROTATIONS: dict[Pattern, Callable[[Rewriter, Match], Rotation | None]] = {
    ("RotaryEmbedding", "x"): _from_operator,
    ("Add", ("Mul", "x", "cos"), ("Mul", "swapped", "sin")): _from_primitives,
}
