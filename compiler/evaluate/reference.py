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

    def slabs(self) -> Iterator[tuple[int, int, NDArray[np.float32]]]:
        """Read the head now, and then give a sequence's number, a position, and the logits of a run from there."""
        return self._run_head([load() for load in cut_stage(self._head, hardware.usable_cpus())])

    def _run_head(self, head: Sequence[Runner]) -> Iterator[tuple[int, int, NDArray[np.float32]]]:
        for number, (state, length) in enumerate(zip(self._states, self._lengths, strict=True)):
            step = length if self._head.attends else SLAB_TOKENS
            for start in range(0, length, step):
                result = {value: array[:, start : start + step] for value, array in state.items()}
                for runner in head:
                    (result,) = runner.run([result])
                yield number, start, result[self._head.kept[0]][0]
