"""Measure plans against one model on one text."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from precast.compiler.cache.entries import Entry, digest
from precast.compiler.evaluate.pooled import compare_pooled
from precast.compiler.evaluate.quality import LogitComparison
from precast.compiler.evaluate.reference import GraphLogits, Slabs
from precast.compiler.evaluate.texts import Text
from precast.compiler.frontend.checkpoint.families import describe_checkpoint
from precast.compiler.frontend.model import Model, read_model
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.graph.pooling import read_task
from precast.compiler.lower.program import read_program
from precast.compiler.plan.restore import restore_graph
from precast.compiler.progress import Progress
from precast.compiler.source.find import find_source
from precast.quantize.session import StageError
from precast.runtime import Engine
from precast.runtime.errors import ModelError, OptionError
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.report import PooledQuality, Quality
from precast.runtime.text.tokenizer import Tokenizer

Pairs = Iterator[tuple[int, int, NDArray[np.float32], NDArray[np.float32]]]
"""A sequence's number, a position in it, and the reference's and the plan's logits from there on."""


class Evaluator:
    """Computes the reference for the first plan, and reuses it for any others with that tokenizer and context."""

    def __init__(self, model: Model, text: Text, progress: Progress) -> None:
        self._model = model
        self._text = text
        self._progress = progress
        self._reference: GraphLogits | None = None
        self._measured: dict[str, Quality | PooledQuality] = {}  # by the hashes of a plan's files

    def measure(self, path: Path) -> Quality | PooledQuality:
        """Return a plan's quality. A plan with the same files as an earlier one, such as a trial, is not run again."""
        plan = Plan(path)
        key = digest(plan.manifest.files)
        if key not in self._measured:
            try:
                self._measured[key] = self._compare(plan)
            except StageError as error:
                raise ModelError(f"{error}, so the loss cannot be measured. Compile with --no-eval.") from error
        return self._measured[key]

    def _compare(self, plan: Plan) -> Quality | PooledQuality:
        """Run the plan's fastest target that runs here, or else its quantized graph, beside the reference."""
        manifest = plan.manifest
        if manifest.pooling:
            return compare_pooled(plan, self._model, self._text, self._progress)
        graph = self._model.copy_graph().graph
        sequences = self._text.sequences(Tokenizer(plan.tokenizer_files()), manifest.max_context, manifest.vocab_size)
        if self._reference is None:
            cache = Entry("references", list[np.ndarray], self._model.cache_key(), sequences)
            self._reference = GraphLogits(graph, sequences, "Running the reference", self._progress, cache)
        target = next((target.name for target in manifest.targets if target.needs.unmet() is None), None)
        unscored = self._text.unscored
        if target:
            # The head is read before the plan is mapped, since a large one takes memory for a moment.
            pairs = _run_plan(plan, target, sequences, self._reference.slabs(unscored))
        else:
            own = GraphLogits(restore_graph(plan).graph, sequences, "Running the quantized graph", self._progress)
            both = zip(self._reference.slabs(unscored), own.slabs(unscored), strict=True)
            pairs = ((*slab, actual) for slab, (*_, actual) in both)
        comparison = LogitComparison()
        with self._progress.bar("Measuring the loss", sum(len(x) - int(len(x) * unscored) for x in sequences)) as bar:
            for number, start, expected, actual in pairs:
                comparison.add(sequences[number], start, expected, actual)
                bar.update(len(expected))
        quantized = any(node.op_type == "DequantizeLinear" for node in graph)
        return comparison.result(self._text.name, target, reference_is_quantized=quantized)


def evaluate_plan(path: Path, text: Text, model: str | None, progress: Progress) -> Quality | PooledQuality:
    """Measure a plan against `model`, or by default against the files that it was built from."""
    return Evaluator(find_reference(Plan(path), model, progress), text, progress).measure(path)


def find_reference(plan: Plan, model: str | None, progress: Progress, max_context: int | None = None) -> Model:
    """Return `model`, or else the plan's source, checked to have logits that can be compared with the plan's."""
    remedy = "Name the model with `precast eval --model`"
    name, revision = (plan.report.source, plan.report.revision) if model is None else (model, None)
    if name is None or (model is None and not revision and not Path(name).exists()):
        cause = f"{name}, its source, is gone" if name else "its report.json names no source"
        raise OptionError(f"{plan.path} cannot be measured: {cause}. {remedy}.", field="model")
    lora = Path(plan.report.lora) if plan.report.lora else None
    source = find_source(name, revision, vet=describe_checkpoint, progress=progress.visible, lora=lora)
    found = read_model(source, max_context or plan.manifest.max_context)
    program = read_program(found.copy_graph(), found.max_context)
    tokenizer = read_tokenizer_files(source.folder)["tokenizer.json"]
    if program.vocab_size != plan.manifest.vocab_size or not _same_tokens(
        tokenizer, plan.tokenizer_files()["tokenizer.json"]
    ):
        raise OptionError(f"{name} has another vocabulary than {plan.path}. {remedy}.", field="model")
    if (read_task(found.graph)[0], program.output_size) != (plan.manifest.task, plan.manifest.output_size):
        raise OptionError(f"{name} has another kind of output than {plan.path}. {remedy}.", field="model")
    if found.source_files() != plan.manifest.source:
        if model is None:
            raise OptionError(f"{name} has changed since {plan.path} was built. {remedy}.", field="model")
        progress.note(f"{model} is not the files that the plan was built from.")
    return found


def _run_plan(plan: Plan, target: str, sequences: list[list[int]], slabs: Slabs) -> Pairs:
    with Engine(plan.path, target=target, kv_cache_tokens=max(map(len, sequences)), prefix_cache=False) as engine:
        for number, own in groupby(slabs, key=lambda slab: slab[0]):
            logits = engine.logits(sequences[number])
            for _, start, expected in own:
                yield number, start, expected, logits[start : start + len(expected)]


def _same_tokens(first: bytes, second: bytes) -> bool:
    """Return whether two `tokenizer.json` files encode a text alike. Tools write one tokenizer in many ways."""
    sample = Text.builtin().content
    return len({tuple(Tokenizer({"tokenizer.json": x}).encode(sample)) for x in {first, second}}) == 1
