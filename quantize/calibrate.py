"""Quantize a model a stage at a time, from what its matrices see on sample text.

The text goes through the float model and the quantized one side by side. Each matrix is first refitted so that, from
the quantized model's input, it comes closer to the float model's output; where that output joins the residual stream,
it also takes back some of the stream's drift. It is then balanced, and rounded with error feedback.
"""

from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from precast.quantize.formats import Format, QuantizeError
from precast.quantize.gptq import FactoredHessian, quantize_gptq
from precast.quantize.graph import WeightSite
from precast.quantize.rtn import Floats, require_quantizable, round_scales
from precast.quantize.smoothing import Fold, choose_gains, find_fold
from precast.quantize.stages import Stage, StageRunner, State, first_state, initializer_of, split_stages
from precast.quantize.weight import Weight

DAMPING = 0.08  # added to each input's own second moment, as a share of it
REFIT_DAMPING = 0.5  # the refit has as many unknowns as the matrix, so it trusts the sample less
REFIT_SHARE = 0.5
LOUDEST_TOKEN = 4.0  # times the median; a sequence's first token can be a thousand times louder, and would decide all


class Calibrator:
    """Fills `rounded` for the weights in `formats`, and folds the gains that it chose into the graph's norms."""

    def __init__(
        self,
        graph: ir.Graph,
        formats: Mapping[WeightSite, Format],
        rounded: MutableMapping[WeightSite, Weight],
        round_plainly: Callable[[WeightSite, Format], Weight],
        threads: int,
    ) -> None:
        self.stages = split_stages(graph)
        self._graph, self._formats, self._rounded = graph, formats, rounded
        self._round_plainly, self._threads = round_plainly, threads
        self._weights = {weight.initializer: weight for weight in formats}
        uses = Counter(initializer_of(x) for stage in self.stages for x in stage.constants for _ in x.uses())
        # A matrix with two uses has no one input to be fitted to.
        self._fitted = {x for x, weight in self._weights.items() if uses[x] == 1 and not weight.at_edge}

    def run(self, sequences: Sequence[Sequence[int]], on_stage: Callable[[], object]) -> None:
        """Calibrate on these token ids."""
        exact = [first_state(self._graph, tokens) for tokens in sequences]
        drifted = list(exact)
        for stage in self.stages:
            own = [self._weights[x] for x in map(initializer_of, stage.constants) if x in self._weights]
            matrices = self._fit(stage, exact, drifted)
            for weight in own:
                if weight not in self._rounded:
                    self._rounded[weight] = self._round_plainly(weight, self._formats[weight])
            if stage is not self.stages[-1]:
                matrices |= {x: self._rounded[x].dequantize() for x in own if x not in matrices}
                replaced = {weight.initializer: weight.as_stored(matrix) for weight, matrix in matrices.items()}
                runner = StageRunner(stage, self._threads)
                for i in range(len(sequences)):
                    (exact[i],), (drifted[i],) = runner.run([exact[i]]), runner.run([drifted[i]], replaced)
            on_stage()

    def _fit(self, stage: Stage, exact: list[State], drifted: list[State]) -> dict[WeightSite, Floats]:
        """Round the stage's matrices, and return what they then multiply the unbalanced input by."""
        opening = [node for node in stage.matmuls if node.inputs[0] in stage.inputs]  # the states hold their input
        roots = {node: initializer_of(x) for node in opening if (x := node.inputs[1]) is not None}
        members = {node: self._weights[root] for node, root in roots.items() if root in self._fitted}
        if not members:
            return {}
        parts = [weight.read().astype(np.float32) for weight in members.values()]
        for weight, part in zip(members.values(), parts, strict=True):
            require_quantizable(part, weight.name)
        moments, matrix = _refit(list(members), np.concatenate(parts).T, exact, drifted)
        gains = np.ones(len(matrix), np.float32)
        if fold := find_fold(list(members), len(matrix), self._fitted):
            gains = self._apply(fold, choose_gains(moments.diagonal(), matrix, fold))
        feedback = FactoredHessian.of(_damped(moments, DAMPING) / np.outer(gains, gains))
        balanced = np.split(matrix * gains[:, None], np.cumsum([len(part) for part in parts])[:-1], axis=1)
        effective = {}
        for weight, part in zip(members.values(), balanced, strict=True):
            rounded = quantize_gptq(np.ascontiguousarray(part), self._formats[weight], feedback)
            self._rounded[weight], effective[weight] = rounded, rounded.dequantize() / gains
        return effective

    def _apply(self, fold: Fold, gains: Floats) -> Floats:
        """Divide the activation by `gains`. Its stage has already run, so the states keep their meaning."""
        if weight := self._weights.get(fold.initializer):
            rounded = self._rounded[weight]
            assert rounded.scales is not None
            divided = rounded.scales().astype(np.float32) / gains[:, None]
            scales = round_scales(divided, rounded.format).astype(rounded.scales().dtype)
            self._rounded[weight] = replace(rounded, scales=lambda: scales)
        else:
            scale = fold.initializer.const_value
            assert scale is not None
            fold.initializer.const_value = ir.Tensor(scale.numpy() / gains, name=fold.initializer.name)
        return gains[fold.channels]


def _refit(matmuls: list[ir.Node], matrix: Floats, exact: list[State], drifted: list[State]) -> tuple[Floats, Floats]:
    """The second moments of the drifted input, and the [inputs, outputs] matrix moved towards undoing the drift."""
    source = matmuls[0].inputs[0]
    assert source is not None
    (inputs, outputs), residual = matrix.shape, _residual(matmuls, exact[0], matrix.shape[1])
    project_first = residual is not None or outputs < inputs
    moments = np.zeros((inputs, inputs), np.float32)
    overlap = np.zeros((inputs, outputs if project_first else inputs), np.float32)
    for start in range(0, len(exact), 8):  # enough rows for the products to run at full speed
        wanted, got = exact[start : start + 8], drifted[start : start + 8]
        x, miss = _rows(got, source), _rows(wanted, source)
        trust = _trust(miss)
        miss -= x
        miss = miss @ matrix if project_first else miss
        if residual is not None:
            stream = _rows(wanted, residual)
            trust, miss = np.minimum(trust, _trust(stream)), miss + (stream - _rows(got, residual))
        x *= trust
        moments += x.T @ x
        overlap += x.T @ (miss * trust)
    if not (np.isfinite(moments).all() and np.isfinite(overlap).all()):
        raise QuantizeError(f"The input of {matmuls[0].name} is NaN or infinite on the calibration text")
    step = np.linalg.solve(_damped(moments, REFIT_DAMPING), overlap).astype(np.float32)
    return moments, matrix + REFIT_SHARE * (step if project_first else step @ matrix)


def _residual(matmuls: list[ir.Node], state: State, width: int) -> ir.Value | None:
    """The stream that a lone matmul's result is added to."""
    users = matmuls[0].outputs[0].consumers()
    if len(matmuls) > 1 or len(users) != 1 or users[0].op_type != "Add":
        return None
    return next((x for x in users[0].inputs if x in state and x is not None and state[x].shape[2:] == (width,)), None)


def _rows(states: list[State], value: ir.Value) -> Floats:
    return np.concatenate([state[value][0] for state in states])


def _trust(rows: Floats) -> Floats:
    sizes = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + np.float32(1e-20)
    trust: Floats = np.minimum(1, LOUDEST_TOKEN * np.median(sizes) / sizes)
    return trust


def _damped(moments: Floats, share: float) -> Floats:
    """Positive definite even where an input is never active."""
    activity, damped = moments.diagonal(), moments.copy()
    np.fill_diagonal(damped, activity + share * (activity + 0.1 * np.median(activity)) + 1e-8 * activity.mean() + 1e-12)
    return damped
