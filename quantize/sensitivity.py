"""Measure how much KL divergence each weight would add if it alone were in the narrow format of a mix.

Following every weight's error to the logits would take hundreds of passes. So one probe quantizes a whole layer and is
followed to the logits, and its divergence is shared among the layer's weights by how much each alone disturbs the
layer's output. All probes travel together, so that each weight is read once.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from precast.quantize.constants import initializer_of
from precast.quantize.divergence import mean_divergence
from precast.quantize.formats import MIXED_PRECISION, Format
from precast.quantize.graph import WeightSite
from precast.quantize.rtn import Floats
from precast.quantize.stages import Stage, StageRunner, State, first_state, split_stages
from precast.quantize.weight import Weight

Probe = tuple[WeightSite, ...]  # the weights that it quantizes


def split_layers(graph: ir.Graph) -> list[list[Stage]]:
    """Group the stages: the embedding, those from each attention up to the next, and the head."""
    *body, head = split_stages(graph)
    layers: list[list[Stage]] = []
    for stage in body:
        if stage.attends or not layers:
            layers.append([])
        layers[-1].append(stage)
    return [*layers, [head]]


def measure_sensitivity(
    layers: Sequence[list[Stage]],
    sites: Sequence[WeightSite],
    sequences: Sequence[Sequence[int]],
    rtn: Callable[[WeightSite, Format], Weight],
    threads: int,
    on_layer: Callable[[], object],
) -> dict[WeightSite, float]:
    """Return the KL divergence that each weight would add. `sequences` are token ids, all of one length."""
    graph = layers[0][0].nodes[0].graph
    assert graph is not None
    singles = [first_state(graph, tokens) for tokens in sequences]
    exact = {value: np.concatenate([state[value] for state in singles]) for value in singles[0]}
    by_initializer = {site.initializer: site for site in sites}
    probes: dict[Probe, State] = {}
    shares: dict[WeightSite, float] = {}
    losses: dict[WeightSite, float] = defaultdict(float)
    for layer in layers:
        roots = dict.fromkeys(initializer_of(x) for stage in layer for x in stage.constants)
        used = [by_initializer[root] for root in roots if root in by_initializer]
        quantized = {site: site.as_stored(rtn(site, MIXED_PRECISION[0]).dequantize()) for site in used}
        advance = partial(_advance, [StageRunner(stage, threads) for stage in layer], quantized)
        before = exact
        exact = advance(before, ())
        if new := tuple(site for site in used if site not in shares):
            disturbances = [_disturbance(exact, advance(before, (site,))) for site in new] if len(new) > 1 else [1.0]
            shares |= {site: own / (sum(disturbances) or 1) for site, own in zip(new, disturbances, strict=True)}
            probes[new] = before
        for probe, state in probes.items():
            after = advance(state, probe)
            if layer is layers[-1]:
                loss = max(mean_divergence(*exact.values(), *after.values()), 0)
                losses.update({site: loss * shares[site] for site in probe})
            else:
                probes[probe] = after
        on_layer()
    return {site: losses[site] for site in sites}


def _advance(runners: list[StageRunner], quantized: dict[WeightSite, Floats], state: State, probe: Probe) -> State:
    for runner in runners:
        (state,) = runner.run([state], {site.initializer: quantized[site] for site in probe if site in quantized})
    return state


def _disturbance(exact: State, disturbed: State) -> float:
    """Return the squared error relative to each token's own size, since a norm is what reads it next."""
    total = 0.0
    for value, expected in exact.items():
        if expected.dtype.kind == "f":
            errors = np.square(disturbed[value] - expected).sum(axis=-1)
            sizes = np.square(expected).sum(axis=-1)
            total += float((errors / (sizes + 1e-20)).mean())
    return total
