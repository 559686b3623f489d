"""Measure how much KL divergence each weight would add if it alone were in the narrow format of a mix.

Following every weight's error to the logits would take hundreds of passes. So one probe rounds a whole layer and is
followed to the logits, and its divergence is shared among the layer's weights by how much each alone disturbs the
layer's output. All probes travel together, so that each weight is read once.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from precast.quantize.divergence import mean_divergence
from precast.quantize.formats import MIXED_PRECISION, Format
from precast.quantize.graph import WeightSite
from precast.quantize.rtn import Floats
from precast.quantize.stages import Stage, StageRunner, State, first_state, initializer_of, split_stages
from precast.quantize.weight import Weight

Probe = tuple[WeightSite, ...]  # what it rounds


def split_layers(graph: ir.Graph) -> list[list[Stage]]:
    """The embedding, the stages from each attention up to the next, and the head."""
    *body, head = split_stages(graph)
    layers: list[list[Stage]] = []
    for stage in body:
        if stage.attends or not layers:
            layers.append([])
        layers[-1].append(stage)
    return [*layers, [head]]


def measure_sensitivity(
    layers: Sequence[list[Stage]],
    weights: Sequence[WeightSite],
    sequences: Sequence[Sequence[int]],
    round_weight: Callable[[WeightSite, Format], Weight],
    threads: int,
    on_layer: Callable[[], object],
) -> dict[WeightSite, float]:
    """`sequences` are token ids, all of one length."""
    graph = layers[0][0].nodes[0].graph
    assert graph is not None
    singles = [first_state(graph, tokens) for tokens in sequences]
    exact = {value: np.concatenate([state[value] for state in singles]) for value in singles[0]}
    by_initializer = {weight.initializer: weight for weight in weights}
    probes: dict[Probe, State] = {}
    shares: dict[WeightSite, float] = {}
    losses: dict[WeightSite, float] = defaultdict(float)
    for layer in layers:
        roots = dict.fromkeys(initializer_of(x) for stage in layer for x in stage.constants)
        used = [by_initializer[root] for root in roots if root in by_initializer]
        rounded = {weight: weight.as_stored(round_weight(weight, MIXED_PRECISION[0]).dequantize()) for weight in used}
        advance = partial(_advance, [StageRunner(stage, threads) for stage in layer], rounded)
        before, exact = exact, advance(exact, ())
        if new := tuple(weight for weight in used if weight not in shares):
            harms = [_disturbance(exact, advance(before, (weight,))) for weight in new] if len(new) > 1 else [1.0]
            shares |= {weight: harm / (sum(harms) or 1) for weight, harm in zip(new, harms, strict=True)}
            probes[new] = before
        for probe, state in probes.items():
            after = advance(state, probe)
            if layer is layers[-1]:
                loss = max(mean_divergence(*exact.values(), *after.values()), 0)
                losses.update({weight: loss * shares[weight] for weight in probe})
            else:
                probes[probe] = after
        on_layer()
    return {weight: losses[weight] for weight in weights}


def _advance(runners: list[StageRunner], rounded: dict[WeightSite, Floats], state: State, probe: Probe) -> State:
    for runner in runners:
        (state,) = runner.run([state], {weight.initializer: rounded[weight] for weight in probe if weight in rounded})
    return state


def _disturbance(exact: State, disturbed: State) -> float:
    """Squared error relative to each token's own size, since a norm is what reads it next."""
    total = 0.0
    for value, wanted in exact.items():
        if wanted.dtype.kind == "f":
            errors, sizes = np.square(disturbed[value] - wanted).sum(axis=-1), np.square(wanted).sum(axis=-1)
            total += float((errors / (sizes + 1e-20)).mean())
    return total
