"""Turn another exporter's model into a canonical graph, and make sure that it is the same model."""

import re
from contextlib import suppress

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from precast.compiler.cache.entries import Entry
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.rope import context_limits, rope_settings
from precast.compiler.frontend.onnx import attention
from precast.compiler.frontend.onnx.check import measure_difference
from precast.compiler.frontend.onnx.interface import Interface, read_interface
from precast.compiler.frontend.onnx.rewriter import Rewriter
from precast.compiler.frontend.onnx.rules import PROJECTIONS, RULES
from precast.compiler.frontend.onnx.view import Arrangement, MixedTokensError
from precast.compiler.frontend.onnx.writer import Writer
from precast.compiler.graph.canonical import is_canonical
from precast.compiler.graph.context import ContextLimits, choose_context, limit_context
from precast.compiler.graph.fold import fold_constants
from precast.compiler.graph.pooling import HIDDEN_STATES, TASK_KEY
from precast.compiler.graph.rotated_weights import rotated_nodes
from precast.compiler.progress import Progress
from precast.compiler.source.find import GENAI_CONFIG
from precast.compiler.source.folder import ModelFolder
from precast.compiler.source.sentence_transformers import read_modules
from precast.quantize.pooling import EMBEDDING, LOGITS
from precast.quantize.recurrent import is_unedited
from precast.runtime.errors import ModelError

TOLERANCE = 5e-3  # how far logits may differ, as a share of their spread
TOLERANCE_16_BIT = 5e-2  # the same, if scales or tables are rounded to 16 bits
AFTER_PADDING = ("roberta", "xlm-roberta", "camembert")  # their positions start after the padding token's id


def normalize(model: ir.Model, folder: ModelFolder, max_context: int | None, display: Progress) -> ir.Model:
    """Return the canonical graph, which is `model` itself if that is one already."""
    if model.functions:
        InlinePass(lambda function: not is_unedited(function))(model)
    fold_constants(model, rotated_nodes(model.graph))
    if is_canonical(model.graph) or TASK_KEY in model.metadata_props:
        return model
    original = read_interface(model.graph)
    stated = _stated_context(model, folder)
    display.say("Normalizing")
    graph = Rewriter(original, RULES, choose_context(stated, max_context))
    canonical = _rewrite(graph, bool(read_modules(folder).pooling))
    if stated:
        stated.record(canonical)
    context = limit_context(canonical, max_context)
    rounded = _note_weights(graph.writer, display) or _has_float16(original)

    def compare() -> float:
        return float(measure_difference(original, canonical.graph, graph.writer.pasts, context, display))

    difference = Entry("references", float, "normalized", folder.describe(), context).fetch(compare, display)
    if not difference <= (TOLERANCE_16_BIT if rounded else TOLERANCE):
        raise ModelError(
            "Precast misread the graph: in ONNX Runtime, the logits of its rewrite differ from the original's by "
            f"{difference:.1%}. Compile the model's checkpoint, or a file from an exporter that docs/onnx.md lists."
        )
    return canonical


def _rewrite(graph: Rewriter, is_embedder: bool) -> ir.Model:
    original = graph.interface
    if not original.pasts:
        attention.require_encoder(graph)
    for node in original.nodes:  # no pattern spans a projection, so starting from each keeps the recursion shallow
        if node.op_type in PROJECTIONS and [*map(graph.is_activation, node.inputs[:2])] == [True, False]:
            graph.view(node.outputs[0])
    logits = graph.view(original.logits)
    writer = graph.writer
    with suppress(MixedTokensError):
        rows = Arrangement(logits, logits.labels.shape[-1])
        if rows.runs == 1 and writer.pasts.keys() == {*original.pasts}:
            result = graph.features(rows, logits)
            if name := _name_result(graph, result.value, len(rows.tokens), is_embedder=is_embedder):
                return writer.finish(result, name)
    if not original.pasts:
        raise ModelError(
            f"The encoder's output {original.logits.name} is neither its hidden states nor one row for each text. "
            "Export it again: `optimum-cli export onnx --task feature-extraction`, or `--task text-classification`."
        )
    raise ModelError(
        f"The graph's output {original.logits.name} is not the logits of a decoder that attends to each of its past "
        "inputs. Export the model with its head: `optimum-cli export onnx --task text-generation-with-past`."
    )


def _name_result(graph: Rewriter, result: ir.Value, rows: int, *, is_embedder: bool) -> str | None:
    """Return the canonical name of a result that has so many rows in the probe, or None if no plan gives such."""
    name = str(graph.interface.logits.name)
    if graph.writer.is_pooled:
        return EMBEDDING if re.search("embed|pool", name) else LOGITS
    node = result.producer()
    is_hidden = name == HIDDEN_STATES or (node is not None and node.op_type.endswith("Normalization"))
    if is_hidden and rows == graph.probe.count and (is_embedder or not graph.interface.pasts):
        return HIDDEN_STATES
    return LOGITS if graph.interface.pasts and name not in ("hidden_states", HIDDEN_STATES) else None


def _stated_context(model: ir.Model, folder: ModelFolder) -> ContextLimits | None:
    """Return the context that the metadata or the files beside the graph state. Computed masks have no end."""
    if limits := ContextLimits.from_metadata(model.metadata_props):
        return limits
    config, genai = (folder.read_json(x) if folder.has(x) else {} for x in ("config.json", GENAI_CONFIG))
    sections = [x for x in (genai.get("model"), config.get("text_config"), config) if isinstance(x, dict)]
    names = ("context_length", "max_position_embeddings", "n_positions")
    found = (section.get(name) for section in sections for name in names)
    if (stated := next((int(str(x)) for x in found if str(x).isdecimal()), None)) is None:
        return None
    if config.get("model_type") in AFTER_PADDING:
        stated -= Config(config).count("pad_token_id", 1) + 1
    return context_limits(rope_settings(Config(config)), stated)


def _has_float16(original: Interface) -> bool:
    return any(value.dtype != ir.DataType.FLOAT for value in (*original.pasts, original.logits))


def _note_weights(writer: Writer, display: Progress) -> bool:
    """Tell the user what became of the quantized weights, and return whether any scales were rounded."""
    quantized = [matrix for matrix in writer.matrices if matrix.weight.format.is_quantized]
    if quantized:
        display.note("The graph's quantized weights are not quantized again, whatever --quant is.")
    if rounded := [matrix.scale_error for matrix in quantized if matrix.scale_error]:
        display.note(
            f"{len(rounded)} of {len(quantized)} quantized matrices have scales that float16 cannot hold. "
            f"They are rounded, by up to {100 * max(rounded):.2g}% of a matrix's largest."
        )
    return bool(rounded)
