"""Measure plans against one model on one text."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from precast.compiler.cache.entries import Entry
from precast.compiler.evaluate.quality import Quality, Tally
from precast.compiler.evaluate.reference import GraphLogits
from precast.compiler.evaluate.texts import Text
from precast.compiler.frontend.checkpoint.families import describe_checkpoint
from precast.compiler.frontend.model import Model
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.lower.program import read_program
from precast.compiler.plan.restore import restore_graph
from precast.compiler.progress import Progress
from precast.compiler.source.find import find_source
from precast.quantize.session import StageError
from precast.runtime import Engine
from precast.runtime.errors import ModelError, OptionError
from precast.runtime.plan.folder import Plan
from precast.runtime.text.tokenizer import Tokenizer


class Meter:
    """The reference is computed for the first plan, and serves any others with its tokenizer and context."""

    def __init__(self, model: Model, text: Text, display: Progress) -> None:
        self._model, self._text, self._display = model, text, display
        self._reference: GraphLogits | None = None

    def measure(self, path: Path) -> Quality:
        """Through the fastest target that runs here, or else through the plan's quantized graph."""
        plan = Plan(path)
        manifest, tally, graph = plan.manifest, Tally(), self._model.read()[0].graph
        sequences = self._text.sequences(Tokenizer(plan.tokenizer_files()), manifest.max_context, manifest.vocab_size)
        target = next((target.name for target in manifest.targets if target.needs.unmet() is None), None)
        try:
            if self._reference is None:
                cache = Entry("references", self._model.key(), sequences)
                self._reference = GraphLogits(graph, sequences, "Running the reference", self._display, cache)
            if target:
                pairs = self._run_plan(path, target, sequences, self._reference)
            else:
                own = GraphLogits(restore_graph(plan).graph, sequences, "Running the quantized graph", self._display)
                pairs = (
                    (*slab, actual) for slab, (*_, actual) in zip(self._reference.slabs(), own.slabs(), strict=True)
                )
            with self._display.bar("Measuring the loss", sum(map(len, sequences))) as bar:
                for number, start, expected, actual in pairs:
                    tally.add(sequences[number], start, expected, actual)
                    bar.update(len(expected))
        except StageError as error:
            raise ModelError(f"{error}, so the loss cannot be measured. Compile with --no-eval.") from error
        quantized = any(node.op_type == "DequantizeLinear" for node in graph)
        return tally.result(self._text.name, target, reference_is_quantized=quantized)

    def _run_plan(
        self, path: Path, target: str, sequences: list[list[int]], reference: GraphLogits
    ) -> Iterator[tuple[int, int, NDArray[np.float32], NDArray[np.float32]]]:
        with Engine(path, target=target, kv_cache_tokens=max(map(len, sequences)), prefix_cache=False) as engine:
            for number, start, expected in reference.slabs():
                if start == 0:
                    logits = engine.logits(sequences[number])
                yield number, start, expected, logits[start : start + len(expected)]


def evaluate_plan(path: Path, text: Text, model: str | os.PathLike[str] | None, display: Progress) -> Quality:
    """Against `model`, or by default the files that the plan was built from."""
    return Meter(find_reference(Plan(path), model, display), text, display).measure(path)


def find_reference(plan: Plan, model: str | os.PathLike[str] | None, display: Progress) -> Model:
    """A model whose logits can be compared with the plan's."""
    remedy, recorded = "Name the model with `precast eval --model`", plan.report.get("source")
    if model is None and not (recorded and (plan.report.get("revision") or Path(recorded).exists())):
        cause = f"{recorded}, its source, is gone" if recorded else "its report.json names no source"
        raise OptionError(f"{plan.path} cannot be measured: {cause}. {remedy}.", field="model")
    wanted = (str(recorded), plan.report.get("revision")) if model is None else (model, None)
    found = Model(find_source(*wanted, vet=describe_checkpoint, progress=display.visible), plan.manifest.max_context)
    vocabulary = read_program(*found.read()).vocab_size
    tokenizer = read_tokenizer_files(found.source.folder)["tokenizer.json"]
    if vocabulary != plan.manifest.vocab_size or not _same_tokens(tokenizer, plan.tokenizer_files()["tokenizer.json"]):
        raise OptionError(f"{wanted[0]} has another vocabulary than {plan.path}. {remedy}.", field="model")
    if found.source.folder.describe() != plan.manifest.source:
        if model is None:
            raise OptionError(f"{recorded} has changed since {plan.path} was built. {remedy}.", field="model")
        display.note(f"{model} is not the files that the plan was built from.")
    return found


def _same_tokens(first: bytes, second: bytes) -> bool:
    """Tools write one tokenizer in many ways, so compare what it does."""
    sample = Text.builtin(quick=False).content
    return len({tuple(Tokenizer({"tokenizer.json": x}).encode(sample)) for x in {first, second}}) == 1
