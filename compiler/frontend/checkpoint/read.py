"""A checkpoint folder as a canonical graph."""

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.description import Description
from precast.compiler.frontend.checkpoint.lora import LoraCheckpoint
from precast.compiler.source.adapter import has_adapter
from precast.compiler.source.folder import ModelFolder


def export_checkpoint(description: Description, folder: ModelFolder, note: Callable[[str], object]) -> ir.Model:
    """Return the graph of the folder's weights, with its adapter merged in if it has one."""
    if not has_adapter(folder):
        return description.export(Checkpoint.open(folder, note))
    checkpoint = LoraCheckpoint(folder, note)
    return replace(description, vocab_size=checkpoint.vocab_size(description.vocab_size)).export(checkpoint)
