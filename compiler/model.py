"""A source as a canonical graph."""

from dataclasses import dataclass

import onnx_ir as ir

from precast.compiler import onnx_file
from precast.compiler.cache import digest
from precast.compiler.export.checkpoint import Checkpoint
from precast.compiler.export.families import describe_checkpoint
from precast.compiler.normalize.context import limit_context
from precast.compiler.normalize.fold import fold_constants
from precast.compiler.progress import Progress
from precast.compiler.source import Source
from precast.targets.catalog import resolve_targets


@dataclass(frozen=True)
class Model:
    """Quantizing rewrites a graph, so each stage that needs the original reads its own. Weights are read lazily."""

    source: Source
    max_context: int | None

    def read(self, display: Progress | None = None) -> tuple[ir.Model, int]:
        """The graph, and the positions that it is limited to."""
        graph = read_graph(self.source, display or Progress(visible=False))
        return graph, limit_context(graph, self.max_context)

    def key(self) -> str:
        """For caching what is computed from the whole model, which is the same only on one kind of CPU."""
        self.read()  # so that every file is counted
        return digest(self.source.folder.describe(), self.max_context, resolve_targets(["cpu"]))


def read_graph(source: Source, display: Progress) -> ir.Model:
    """Export a checkpoint, or normalize an ONNX file."""
    if source.onnx_file:
        model = onnx_file.load_onnx(source.folder, source.onnx_file)
        fold_constants(model)
        return model
    decoder, unknown = describe_checkpoint(source.folder)
    if unknown:
        display.note(f"config.json has fields that are no part of this architecture: {', '.join(unknown)}.")
    return decoder.export(Checkpoint(source.folder, display.note))
