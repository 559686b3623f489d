"""Quantize a model a stage at a time, from the activations that its matrices see on calibration text.

The text goes through the float model and the quantized one side by side. Each matrix is first refitted so that, from
the quantized model's input, it comes closer to the float model's output; where that output joins the residual stream,
it also takes back some of the stream's drift. It then gets smoothing scales, and is quantized by GPTQ.
"""

from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from precast.quantize.constants import initializer_of
from precast.quantize.formats import Format, QuantizeError
from precast.quantize.gptq import FactoredHessian, quantize_gptq
from precast.quantize.graph import WeightSite
from precast.quantize.rtn import Floats, require_quantizable, round_scales
from precast.quantize.smoothing import Fold, choose_smoothing_scales, find_fold
from precast.quantize.stages import Stage, StageRunner, State, first_state, split_stages
from precast.quantize.weight import Weight

DAMPING = 0.08  # added to each element of the Hessian's diagonal, as a share of it
REFIT_DAMPING = 0.5  # the refit has as many unknowns as the matrix, so it trusts the sample less
REFIT_SHARE = 0.5  # of the least-squares step that is taken
OUTLIER_NORM = 4.0  # times the median; a sequence's first token can be a thousand times larger, and would decide all
BATCH_SEQUENCES = 8  # enough rows for the Hessian's products to run at full speed


class Calibrator:
    """Fills `results` for the weights in `formats`, and folds the smoothing scales into the graph's norms."""

    def __init__(
        self,
        graph: ir.Graph,
        formats: Mapping[WeightSite, Format],
        results: MutableMapping[WeightSite, Weight],
        rtn: Callable[[WeightSite, Format], Weight],
        threads: int,
    ) -> None:
        self.stages = split_stages(graph)
        self._graph = graph
        self._formats = formats
        self._results = results
        self._rtn = rtn
        self._threads = threads
        self._sites = {site.initializer: site for site in formats}
        uses = Counter(initializer_of(x) for stage in self.stages for x in stage.constants for _ in x.uses())
        # A matrix with two uses has no one input to be fitted to.
        self._fitted = {x for x, site in self._sites.items() if uses[x] == 1 and not site.at_edge}

    def run(self, sequences: Sequence[Sequence[int]], on_stage: Callable[[], object]) -> None:
        """Calibrate on these token ids."""
        exact = [first_state(self._graph, tokens) for tokens in sequences]  # the float model's states
        drifted = list(exact)  # the quantized model's
        for stage in self.stages:
            sites = [self._sites[x] for x in map(initializer_of, stage.constants) if x in self._sites]
            matrices = self._fit(stage, exact, drifted)
            for site in sites:
                if site not in self._results:
                    self._results[site] = self._rtn(site, self._formats[site])
            if stage is not self.stages[-1]:
                matrices |= {site: self._results[site].dequantize() for site in sites if site not in matrices}
                replaced = {site.initializer: site.as_stored(matrix) for site, matrix in matrices.items()}
                runner = StageRunner(stage, self._threads)
                for i in range(len(sequences)):
                    (exact[i],) = runner.run([exact[i]])
                    (drifted[i],) = runner.run([drifted[i]], replaced)
            on_stage()

    def _fit(self, stage: Stage, exact: list[State], drifted: list[State]) -> dict[WeightSite, Floats]:
        """Quantize the stage's matrices by GPTQ, and return what they then multiply the unsmoothed input by."""
        opening = [node for node in stage.matmuls if node.inputs[0] in stage.inputs]  # the states hold their input
        roots = {node: initializer_of(x) for node in opening if (x := node.inputs[1]) is not None}
        sites = {node: self._sites[root] for node, root in roots.items() if root in self._fitted}
        if not sites:
            return {}
        parts = [site.read().astype(np.float32) for site in sites.values()]
        for site, part in zip(sites.values(), parts, strict=True):
            require_quantizable(part, site.name)
        hessian, matrix = _refit(list(sites), np.concatenate(parts).T, exact, drifted)
        smoothing = np.ones(len(matrix), np.float32)
        if fold := find_fold(list(sites), len(matrix), self._fitted):
            by_channel = choose_smoothing_scales(hessian.diagonal(), matrix, fold)
            self._divide(fold, by_channel)
            smoothing = by_channel[fold.channels]
        factored = FactoredHessian.of(_damped(hessian, DAMPING) / np.outer(smoothing, smoothing))
        smoothed = np.split(matrix * smoothing[:, None], np.cumsum([len(part) for part in parts])[:-1], axis=1)
        effective = {}
        for site, part in zip(sites.values(), smoothed, strict=True):
            weight = quantize_gptq(np.ascontiguousarray(part), self._formats[site], factored)
            self._results[site] = weight
            effective[site] = weight.dequantize() / smoothing
        return effective

    def _divide(self, fold: Fold, smoothing: Floats) -> None:
        """Divide an activation by its smoothing scales. Its stage has already run, so the states keep their meaning."""
        if site := self._sites.get(fold.initializer):
            weight = self._results[site]
            before = weight.parts["scales"]()
            after = round_scales(before.astype(np.float32) / smoothing[:, None], weight.format).astype(before.dtype)
            self._results[site] = replace(weight, scales=lambda: after)
        else:
            norm = fold.initializer.const_value
            assert norm is not None
            fold.initializer.const_value = ir.Tensor(norm.numpy() / smoothing, name=fold.initializer.name)


def _refit(matmuls: list[ir.Node], matrix: Floats, exact: list[State], drifted: list[State]) -> tuple[Floats, Floats]:
    """Return the Hessian of the drifted input, and the [inputs, outputs] matrix moved towards undoing the drift."""
    source = matmuls[0].inputs[0]
    assert source is not None
    inputs, outputs = matrix.shape
    residual = _find_residual(matmuls, exact[0], outputs)
    project_first = residual is not None or outputs < inputs
    hessian = np.zeros((inputs, inputs), np.float32)
    correlation = np.zeros((inputs, outputs if project_first else inputs), np.float32)  # of the input with the drift
    for start in range(0, len(exact), BATCH_SEQUENCES):
        batch = slice(start, start + BATCH_SEQUENCES)
        x = _rows(drifted[batch], source)
        drift = _rows(exact[batch], source)
        token_weights = _token_weights(drift)
        drift -= x
        if project_first:
            drift = drift @ matrix
        if residual is not None:
            stream = _rows(exact[batch], residual)
            token_weights = np.minimum(token_weights, _token_weights(stream))
            drift = drift + (stream - _rows(drifted[batch], residual))
        x *= token_weights
        hessian += x.T @ x
        correlation += x.T @ (drift * token_weights)
    if not (np.isfinite(hessian).all() and np.isfinite(correlation).all()):
        raise QuantizeError(f"The input of {matmuls[0].name} is NaN or infinite on the calibration text")
    step = np.linalg.solve(_damped(hessian, REFIT_DAMPING), correlation).astype(np.float32)
    return hessian, matrix + REFIT_SHARE * (step if project_first else step @ matrix)


def _find_residual(matmuls: list[ir.Node], state: State, outputs: int) -> ir.Value | None:
    """Return the residual stream that a lone matmul's result is added to, if there is one."""
    users = matmuls[0].outputs[0].consumers()
    if len(matmuls) > 1 or len(users) != 1 or users[0].op_type != "Add":
        return None
    return next((x for x in users[0].inputs if x is not None and x in state and state[x].shape[2:] == (outputs,)), None)


def _rows(states: list[State], value: ir.Value) -> Floats:
    return np.concatenate([state[value][0] for state in states])


def _token_weights(rows: Floats) -> Floats:
    """Return a factor for each token, which brings an outlier's norm down to `OUTLIER_NORM` medians."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + np.float32(1e-20)
    weights: Floats = np.minimum(1, OUTLIER_NORM * np.median(norms) / norms)
    return weights


def _damped(hessian: Floats, share: float) -> Floats:
    """Return the Hessian with a larger diagonal, which is positive definite even where an input is never active."""
    activity = hessian.diagonal()
    damped = hessian.copy()
    np.fill_diagonal(damped, activity + share * (activity + 0.1 * np.median(activity)) + 1e-8 * activity.mean() + 1e-12)
    return damped
