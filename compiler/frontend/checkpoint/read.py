"""A checkpoint folder as a canonical graph."""

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.description import Description
from precast.compiler.frontend.checkpoint.encoder import Encoder
from precast.compiler.frontend.checkpoint.lora import LoraCheckpoint
from precast.compiler.graph.pooling import HIDDEN_STATES, set_result
from precast.compiler.source.adapter import has_adapter
from precast.compiler.source.folder import ModelFolder


def export_checkpoint(description: Description, folder: ModelFolder, note: Callable[[str], object]) -> ir.Model:
    """Return the graph of the folder's weights, with its adapter merged in if it has one."""
    if not has_adapter(folder):
        return _export(description, Checkpoint.open(folder, note))
    checkpoint = LoraCheckpoint(folder, note)
    return _export(replace(description, vocab_size=checkpoint.vocab_size(description.vocab_size)), checkpoint)


def _export(description: Description, checkpoint: Checkpoint) -> ir.Model:
    """Return the graph. That of a decoder that embeds ends where its head, which it may lack, would start."""
    if isinstance(description, Encoder) or not description.is_embedder:
        return description.export(checkpoint)
    if "embed_tokens.weight" in checkpoint:
        checkpoint.keep_only({"": "model."})
    model = replace(description, tie_word_embeddings=True).export(checkpoint)
    hidden_states = next(node for node in reversed(model.graph) if node.op_type == "MatMul").inputs[0]
    assert hidden_states is not None
    set_result(model, hidden_states, HIDDEN_STATES, description.hidden_size)
    return model
