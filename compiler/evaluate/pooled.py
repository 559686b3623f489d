"""Measure a plan that gives one row for each text against ONNX Runtime's rows for the model."""

import re
from collections.abc import Sequence
from contextlib import closing
from itertools import product

import numpy as np
import onnx_ir as ir

from precast.compiler.cache.entries import Entry
from precast.compiler.evaluate.runners import cut_stage
from precast.compiler.evaluate.texts import Text
from precast.compiler.frontend.model import Model
from precast.compiler.plan.restore import restore_graph
from precast.compiler.progress import Progress
from precast.quantize.stages import first_state, split_stages
from precast.runtime.engine_client import EngineOptions
from precast.runtime.engine_core import EngineCore
from precast.runtime.errors import ModelError, OptionError
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.report import PooledQuality
from precast.runtime.pooler import Rows, TextRun, activate
from precast.runtime.system import hardware
from precast.runtime.text.backend import Encoded
from precast.runtime.text.tokenizer import Tokenizer
from precast.runtime.text.truncation import Frame

QUERIES = 4  # that a reranker is measured with
QUERY_WORDS = 8
QUERY_CHARACTERS = 64
CHARACTERS_PER_TOKEN = 4  # roughly


def compare_pooled(plan: Plan, model: Model, text: Text, progress: Progress) -> PooledQuality:
    """Run the plan's fastest target that runs here, or else its quantized graph, beside the model."""
    manifest = plan.manifest
    assert manifest.pooling
    texts = _encode(text, plan)
    graph = model.copy_graph().graph
    cache = Entry("references", np.ndarray, model.cache_key(), texts)
    expected = cache.fetch(lambda: _run_graph(graph, texts, "Running the reference", progress), progress)
    if target := next((target.name for target in manifest.targets if target.needs.unmet() is None), None):
        actual = _run_plan(plan, target, texts)
    else:
        actual = _run_graph(restore_graph(plan).graph, texts, "Running the quantized graph", progress)
    for rows, owner in ((expected, "model"), (actual, "plan")):
        if not np.isfinite(rows).all():
            raise ModelError(f"The {owner}'s outputs are NaN or infinite. Check the model's weights and config.")
    if manifest.task == "embed":
        cosines = _cosines(expected.astype(np.float64), actual.astype(np.float64))
        figures = {"cosine": cosines.mean(), "lowest_cosine": cosines.min()}
    else:
        same = _same_order(expected, actual) if manifest.task == "rerank" else expected.argmax(1) == actual.argmax(1)
        errors = np.abs(activate(expected, manifest.pooling) - activate(actual, manifest.pooling))
        figures = {"agreement": same.mean(), "largest_score_error": errors.max()}
    return PooledQuality(
        **{name: float(figure) for name, figure in figures.items()},
        texts=len(texts),
        tokens=sum(len(encoded.tokens) for encoded in texts),
        text=text.name,
        target=target,
        reference_is_quantized=any(node.op_type == "DequantizeLinear" for node in graph),
    )


def _encode(text: Text, plan: Plan) -> list[Encoded]:
    """Return the text's lines and sentences, spread over all of it. A reranker gets each with each of some queries."""
    lines = [line.strip() for line in text.content.splitlines() if line.strip()]
    passages = list(dict.fromkeys(part for line in lines for part in (line, *re.split(r"(?<=[.?!]) +", line))))
    limit = min(text.length, plan.manifest.max_context)
    passages = [passage[: 2 * CHARACTERS_PER_TOKEN * limit] for passage in passages]
    passages = passages[:: -(-sum(map(len, passages)) // (CHARACTERS_PER_TOKEN * text.max_tokens))]
    tokenizer = Tokenizer(plan.tokenizer_files())
    given: list[str | tuple[str, str]] = list(passages)
    if is_pair := plan.manifest.task == "rerank":
        if len(passages) < 2:
            raise OptionError(f"{text.name} is too short to measure an order on. Give several lines.", field="text")
        sources = [passages[i * len(passages) // QUERIES] for i in range(QUERIES)]
        given = list(product([" ".join(x.split()[:QUERY_WORDS])[:QUERY_CHARACTERS] for x in sources], passages))
    frame = Frame.of(tokenizer, pair=is_pair)
    texts = []
    for own, encoded in zip(given, tokenizer.encode_batch(given), strict=True):
        if len(encoded.tokens) > limit:
            first = len(tokenizer.encode(own[0], add_special_tokens=False)) if is_pair else None
            encoded = frame.truncate(encoded, limit, first=first)
        # Some models have no embedding for some of their added tokens.
        texts.append(Encoded([min(token, plan.manifest.vocab_size - 1) for token in encoded.tokens], encoded.types))
    return texts


def _run_graph(graph: ir.Graph, texts: Sequence[Encoded], title: str, progress: Progress) -> Rows:
    states = [first_state(graph, tokens, types) for tokens, types in texts]
    for stage in progress.track(title, stages := split_stages(graph)):
        for load in cut_stage(stage, hardware.usable_cpus()):
            states = load().run(states)
    return np.concatenate([state[stages[-1].kept[0]][0] for state in states])


def _run_plan(plan: Plan, target: str, texts: Sequence[Encoded]) -> Rows:
    rows = np.empty((len(texts), plan.manifest.output_size), np.float32)
    room = max(len(encoded.tokens) for encoded in texts)
    with closing(EngineCore(plan.path, EngineOptions(target=target, kv_cache_tokens=room, prefix_cache=False))) as core:
        core.run_all([TextRun(x, row, core.tokenizer, "default", b"", 0) for x, row in zip(texts, rows, strict=True)])
    return rows


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    cosines: np.ndarray = np.minimum((first * second).sum(axis=1) / np.maximum(lengths, 1e-300), 1)
    return cosines


def _same_order(expected: Rows, actual: Rows) -> np.ndarray:
    """Return, for each query and each two of its documents, whether both give them the same order."""
    first, second = np.triu_indices(len(expected) // QUERIES, 1)
    by_query = [rows.reshape(QUERIES, -1) for rows in (expected, actual)]
    same: np.ndarray = np.equal(*(scores[:, first] > scores[:, second] for scores in by_query))
    return same
