"""A graph's logits from ONNX Runtime, computed a stage at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.cache.entries import Entry
from precast.compiler.evaluate.runners import Runner, cut_stage
from precast.compiler.progress import Progress
from precast.quantize.stages import State, first_state, split_stages
from precast.runtime.system import hardware

SLAB_TOKENS = 128  # whose logits are held at a time

Slabs = Iterator[tuple[int, int, NDArray[np.float32]]]


class GraphLogits:
    """Holds the head's inputs, and keeps them in `cache`, rather than the logits, which are fifty times larger."""

    def __init__(
        self,
        graph: ir.Graph,
        sequences: Sequence[list[int]],
        title: str,
        display: Progress,
        cache: Entry[list[np.ndarray]] | None = None,
    ) -> None:
        *body, self._head = split_stages(graph)
        self._inputs = body[-1].kept
        self._lengths = [len(tokens) for tokens in sequences]

        def run_body() -> list[np.ndarray]:
            states = [first_state(graph, tokens) for tokens in sequences]
            for stage in display.track(title, body):
                for load in cut_stage(stage, hardware.usable_cpus()):
                    states = load().run(states)
            return [state[x] for state in states for x in self._inputs]

        arrays = iter(cache.fetch(run_body, display) if cache else run_body())
        self._states: list[State] = [{x: next(arrays) for x in self._inputs} for _ in sequences]

    def slabs(self, skipped: float = 0) -> Slabs:
        """Read the head now, and then give a sequence's number, a position, and the logits of a run from there.

        `skipped` is the share of each sequence, at its start, whose logits are not wanted.
        """
        return self._run_head([load() for load in cut_stage(self._head, hardware.usable_cpus())], skipped)

    def _run_head(self, head: Sequence[Runner], skipped: float) -> Slabs:
        for number, (state, length) in enumerate(zip(self._states, self._lengths, strict=True)):
            step = length if self._head.attends else SLAB_TOKENS
            first = int(length * skipped)
            for start in range(0 if self._head.attends else first, length, step):
                result = {value: array[:, start : start + step] for value, array in state.items()}
                for runner in head:
                    (result,) = runner.run([result])
                yield number, max(start, first), result[self._head.kept[0]][0, max(first - start, 0) :]
