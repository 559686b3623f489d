"""A graph's logits from ONNX Runtime, computed a stage at a time."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.progress import Progress
from precast.quantize.stages import StageRunner, State, first_state, split_stages
from precast.runtime import hardware

SLAB_TOKENS = 128  # whose logits are held at a time


class GraphLogits:
    """Holds what the head takes rather than the logits, which are fifty times larger. `cache` keeps that on disk."""

    def __init__(
        self, graph: ir.Graph, sequences: Sequence[list[int]], title: str, display: Progress, cache: Path | None = None
    ) -> None:
        *body, self._head = split_stages(graph)
        self._inputs, self._lengths = body[-1].kept, [len(tokens) for tokens in sequences]
        if cache is not None and (cached := self._load(cache)):
            self._states = cached
            return
        self._states = [first_state(graph, tokens) for tokens in sequences]
        for stage in display.track(title, body):
            self._states = StageRunner(stage, hardware.usable_cpus()).run(self._states)
        if cache is not None:
            self._save(cache)

    def slabs(self) -> Iterator[tuple[int, int, NDArray[np.float32]]]:
        """The number of a sequence, a position in it, and the logits of a run of tokens from there."""
        head = StageRunner(self._head, hardware.usable_cpus())
        for number, (state, length) in enumerate(zip(self._states, self._lengths, strict=True)):
            step = length if self._head.attends else SLAB_TOKENS
            for start in range(0, length, step):
                (result,) = head.run([{value: array[:, start : start + step] for value, array in state.items()}])
                yield number, start, result[self._head.kept[0]][0]

    def _load(self, path: Path) -> list[State] | None:
        """An archive checks its members as they are read, so a damaged one is only a miss."""
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as saved:
            return [{x: saved[f"{i}.{j}"] for j, x in enumerate(self._inputs)} for i in range(len(self._lengths))]
        return None

    def _save(self, path: Path) -> None:
        arrays = {f"{i}.{j}": state[x] for i, state in enumerate(self._states) for j, x in enumerate(self._inputs)}
        partial = path.with_suffix(f".{os.getpid()}.npz")
        with suppress(OSError):  # a cache that cannot be written only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                np.savez(partial, allow_pickle=False, **arrays)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
