"""Find RoPE's frequencies in a graph that computes its cosines and sines, so that the plan needs no tables of them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.onnx.probe import Probe
from precast.compiler.frontend.onnx.rewriter import Rewriter
from precast.compiler.frontend.onnx.view import Indices


@dataclass(frozen=True)
class Sinusoids:
    """RoPE's cosines are `attention_factor * cos(position * frequencies)`, and its sines likewise."""

    frequencies: tuple[float, ...]
    attention_factor: float


def find_sinusoids(graph: Rewriter, cos: ir.Value, sin: ir.Value, pair_of: Indices) -> Sinusoids | None:
    """Return what `cos` and `sin` are at both ends of the context, or None if they are not one set of sinusoids.

    `pair_of` says which frequency each of their columns should have.
    """
    probe = graph.probe
    if (angles := _angles_behind(cos)) is None or (near := probe.value(angles)).size != probe.count * near.shape[-1]:
        return None
    # Position 1's angles are the frequencies to the last bit, which the cosines would not give back.
    frequencies = tuple(dict.fromkeys(near.reshape(probe.count, -1)[1].tolist()))
    if len(frequencies) != pair_of.max() + 1:
        return None
    found = Sinusoids(frequencies, float(probe.value(cos).flat[0]))
    return found if all(_agree(found, x, cos, sin, pair_of) for x in (probe, graph.last_probe)) else None


def _angles_behind(value: ir.Value) -> ir.Value | None:
    """Return the input of the nearest `Cos` that a value comes from."""
    waiting = [value]
    for x in waiting:
        if (node := x.producer()) and node.op_type == "Cos":
            return node.inputs[0]
        if node and node.op_type not in ("Shape", "Size"):
            waiting += [source for source in node.inputs if source and source not in waiting]
    return None


def _agree(found: Sinusoids, probe: Probe, cos: ir.Value, sin: ir.Value, pair_of: Indices) -> bool:
    angles = np.outer(probe.positions.astype(np.float32), np.array(found.frequencies, np.float32)[pair_of])
    for value, function in ((cos, np.cos), (sin, np.sin)):
        actual = probe.value(value)
        expected = found.attention_factor * function(angles.astype(np.float64))
        tolerance = found.attention_factor * (1e-6 if actual.itemsize >= 4 else 2e-3)
        if actual.size != expected.size or not np.allclose(actual.reshape(angles.shape), expected, 0, tolerance):
            return False
    return True
