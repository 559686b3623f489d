"""Quantize a model a stage at a time, from the activations that its matrices see on calibration text.

The text goes through the float model and the quantized one side by side. Each matrix is first refitted so that, from
the quantized model's input, it comes closer to the float model's output; where that output joins the residual stream,
it also takes back some of the stream's drift. It is then quantized by GPTQ. No other tensor changes.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from precast.quantize.constants import initializer_of
from precast.quantize.experts import ExpertBlock, find_experts
from precast.quantize.formats import FLOAT32, Format, QuantizeError
from precast.quantize.forward import Batch, Forward, Loader, routed_tokens, split_at_matrices
from precast.quantize.gptq import OUTLIER_NORM, FactoredHessian, quantize_gptq, sink_weights
from precast.quantize.graph import WeightSite
from precast.quantize.rtn import Floats, Smoothing, require_quantizable
from precast.quantize.smoothing import token_weights
from precast.quantize.stages import Stage
from precast.quantize.weight import Weight, concatenate

DAMPING = 4.0  # times inputs / tokens is the share added to the Hessian's diagonal. Less fits the text's accidents
REFIT_DAMPING = 0.5  # the refit has as many unknowns as the matrix, so it trusts the sample less
REFIT_SHARE = 0.5  # of the least-squares step that is taken
BATCH_SEQUENCES = 8  # enough rows for the products to run at full speed
SLAB_OUTPUTS = 8192  # of a matrix that are in float32 at a time


@dataclass(frozen=True)
class _Refit:
    """The Hessian of the drifted input, and the change to a matrix that undoes some of the drift."""

    hessian: Floats
    step: Floats  # [inputs, outputs] to add if `is_shift`, or else [inputs, inputs] to mix the matrix's columns by
    is_shift: bool

    def apply(self, matrix: Floats, rows: slice) -> Floats:
        """Return these rows of an [outputs, inputs] matrix, refitted."""
        own = matrix[rows].astype(np.float32)
        return own + (self.step.T[rows] if self.is_shift else own @ self.step.T)


class Calibrator:
    """Fills `results` for the weights in `formats`."""

    def __init__(
        self,
        graph: ir.Graph,
        formats: Mapping[WeightSite, Format],
        results: MutableMapping[WeightSite, Weight],
        smoothing: Mapping[WeightSite, Smoothing],
        rtn: Callable[[WeightSite, Format], Weight],
        load: Loader,
    ) -> None:
        self.stages = split_at_matrices(graph)
        self._graph = graph
        self._formats = formats
        self._results = results
        self._smoothing = smoothing
        self._rtn = rtn
        self._load = load
        self._fitted = {x.products[0]: x for x in formats if x.has_one_input}
        self._tables = {initializer_of(x) for node in graph if node.op_type == "Gather" and (x := node.inputs[0])}

    def run(self, sequences: Sequence[Sequence[int]], on_stage: Callable[[], object]) -> None:
        """Calibrate on these token ids."""
        starts = range(0, len(sequences), BATCH_SEQUENCES)
        exact = [Batch.of(self._graph, sequences[i : i + BATCH_SEQUENCES]) for i in starts]  # the float model's
        drifted = list(exact)  # the quantized model's
        for site, format in self._formats.items():
            if site in self._fitted.values():
                matrix = site.read()
                for start in range(0, len(matrix), SLAB_OUTPUTS):  # a damaged one is named before it spoils others
                    require_quantizable(matrix[start : start + SLAB_OUTPUTS].astype(np.float32), site.name)
            else:
                self._results[site] = self._rtn(site, format)
        for stage in self.stages:
            if block := find_experts(stage.nodes[-1]):
                self._fit_experts(stage, block, exact, drifted)
            elif nodes := [node for node in stage.matmuls if node in self._fitted]:
                self._fit(nodes, exact, drifted)
            if stage is not self.stages[-1]:
                for batches, replaced in ((exact, {}), (drifted, self._quantized(stage))):
                    forward = Forward(stage, self._load, np.float32, replaced)
                    for i, batch in enumerate(batches):
                        batches[i] = forward.run(batch)
            on_stage()

    def _quantized(self, stage: Stage) -> dict[ir.Node, Weight]:
        """Return the weights of the stage's matmuls that are quantized so far. Only experts' are too many to widen."""
        sites = {node: site for node in stage.matmuls if (site := self._fitted.get(node)) and site in self._results}
        if find_experts(stage.nodes[-1]):
            return {node: self._results[site] for node, site in sites.items()}
        return {node: Weight.of(FLOAT32, self._results[site].dequantize()) for node, site in sites.items()}

    def _fit(self, matmuls: list[ir.Node], exact: list[Batch], drifted: list[Batch]) -> None:
        """Quantize the matrices that multiply one input."""
        sites = [self._fitted[node] for node in matmuls]
        refit = _refit(sites, exact, drifted, _find_residual(sites, exact[0]))
        factor = self._factors(refit.hessian, sum(batch.sequences[-1].stop for batch in exact), sites[0])
        for site in sites:
            matrix = site.read()
            format = self._formats[site]
            slabs = []
            for rows in (slice(start, start + SLAB_OUTPUTS) for start in range(0, len(matrix), SLAB_OUTPUTS)):
                is_tied = site.initializer in self._tables  # so its rows must stay the embeddings
                target = matrix[rows].astype(np.float32) if is_tied else refit.apply(matrix, rows)
                slabs.append(quantize_gptq(target, format, factor(format.is_rotated)))
            self._results[site] = concatenate(slabs, axis=0)

    def _fit_experts(self, stage: Stage, block: ExpertBlock, exact: list[Batch], drifted: list[Batch]) -> None:
        """Quantize each expert's matrices with the Hessian of the tokens that are routed to it."""
        rows = np.concatenate([batch.state[block.input][0] for batch in drifted])
        routing = np.concatenate([batch.state[block.routing][0] for batch in drifted])
        routing /= np.sqrt(np.square(routing).sum() / max(np.count_nonzero(routing), 1)) or 1
        unvisited = dict.fromkeys(range(block.num_experts), (np.zeros(0, np.intp), np.zeros((0, 1), np.float32)))
        routed = unvisited | {expert: (tokens, weights) for expert, tokens, weights in routed_tokens(routing)}
        if sites := [self._fitted[node] for node in block.matmuls if node in self._fitted]:
            refit = _refit(sites, exact, drifted, None)
            prior = refit.hessian * (rows.shape[1] / len(rows))  # worth as many tokens as there are inputs
            matrices = {site: site.read() for site in sites}
            shares: dict[WeightSite, list[Weight]] = {site: [] for site in sites}
            for expert, (tokens, weights) in routed.items():
                factor = self._factors(prior + _hessian(rows[tokens] * weights), len(tokens) + len(prior), sites[0])
                for site, matrix in matrices.items():
                    format = self._formats[site]
                    target = refit.apply(matrix, block.share(expert))
                    shares[site].append(quantize_gptq(target, format, factor(format.is_rotated)))
            matrices.clear()
            for site in sites:
                self._results[site] = concatenate(shares.pop(site), axis=0)
        if down := self._fitted.get(block.down):
            forward = Forward(stage, self._load, np.float32, self._quantized(stage))
            format = self._formats[down]
            segments = []
            for expert, (tokens, weights) in routed.items():
                hessian = _hessian(forward.expert_features(expert, rows[tokens], weights))
                _require_finite(down, hessian)
                factor = self._factors(hessian, len(tokens), down, expert)
                target = forward.weights[block.down].take_segment(expert, block.num_experts).dequantize()
                segments.append(quantize_gptq(target, format, factor(format.is_rotated)))
            self._results[down] = concatenate(segments, axis=1)

    def _factors(
        self, hessian: Floats, num_tokens: int, site: WeightSite, segment: int = 0
    ) -> Callable[[bool], FactoredHessian]:
        """Return a function that factors the damped Hessian once, for rotated formats or for the others."""
        factor = partial(FactoredHessian.of, _damped(hessian, DAMPING * len(hessian) / max(num_tokens, 1)))
        return cache(lambda is_rotated: factor(self._smoothing[site][segment, None] if is_rotated else None))


def _refit(sites: list[WeightSite], exact: list[Batch], drifted: list[Batch], residual: ir.Value | None) -> _Refit:
    source = sites[0].input
    assert source is not None
    inputs = sites[0].shape[1]
    matrix = None if residual is None else sites[0].read().astype(np.float32).T
    hessian = np.zeros((inputs, inputs), np.float32)
    correlation = np.zeros(hessian.shape if matrix is None else matrix.shape, np.float32)  # of the input with the drift
    for own, other in zip(exact, drifted, strict=True):
        weights = token_weights(own.state[source][0], OUTLIER_NORM)
        drift = own.state[source][0] - other.state[source][0]
        if residual is not None:
            weights = np.minimum(weights, token_weights(own.state[residual][0], OUTLIER_NORM))
            drift = drift @ matrix + (own.state[residual][0] - other.state[residual][0])
        weights *= sink_weights(own.sequences)
        x = other.state[source][0] * weights
        hessian += x.T @ x
        correlation += x.T @ (drift * weights)
    _require_finite(sites[0], hessian, correlation)
    step = REFIT_SHARE * np.linalg.solve(_damped(hessian, REFIT_DAMPING), correlation).astype(np.float32)
    return _Refit(hessian, step, is_shift=residual is not None)


def _find_residual(sites: list[WeightSite], batch: Batch) -> ir.Value | None:
    """Return the residual stream that a lone matmul's result is added to, if there is one."""
    users = sites[0].products[0].outputs[0].consumers()
    if len(sites) > 1 or len(users) != 1 or users[0].op_type != "Add":
        return None
    streams = [x for x in users[0].inputs if x is not None and x in batch.state]
    return next((x for x in streams if batch.state[x].shape[2:] == sites[0].shape[:1]), None)


def _hessian(rows: Floats) -> Floats:
    x = rows * token_weights(rows, OUTLIER_NORM) if len(rows) else rows
    return x.T @ x


def _require_finite(site: WeightSite, *arrays: Floats) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise QuantizeError(f"The input of {site.name} is NaN or infinite on the calibration text")


def _damped(hessian: Floats, share: float) -> Floats:
    """Return the Hessian with a larger diagonal, which is positive definite even where an input is never active."""
    activity = hessian.diagonal()
    damped = hessian.copy()
    np.fill_diagonal(damped, activity + share * (activity + 0.1 * np.median(activity)) + 1e-8 * activity.mean() + 1e-12)
    return damped
