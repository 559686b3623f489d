"""A source as a canonical graph."""

from dataclasses import dataclass, field

import onnx_ir as ir

from precast.compiler.cache.entries import digest
from precast.compiler.frontend.checkpoint.families import describe_checkpoint
from precast.compiler.frontend.checkpoint.read import export_checkpoint
from precast.compiler.frontend.gguf import read_gguf
from precast.compiler.frontend.onnx.foreign import normalize
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.graph import onnx_file
from precast.compiler.graph.context import limit_context
from precast.compiler.progress import Progress
from precast.compiler.source.find import Source
from precast.targets.catalog import resolve_targets


@dataclass(frozen=True)
class Model:
    """Its source is read once. Quantizing rewrites a graph, so each stage gets a copy, which shares the weights."""

    source: Source
    max_context: int | None
    _read: list[tuple[ir.Model, int]] = field(default_factory=list, init=False, repr=False, compare=False)

    def read(self, display: Progress | None = None) -> tuple[ir.Model, int]:
        """The graph, and the positions that it is limited to. Only the first call has anything to display."""
        graph, context = self._original(display)
        return graph.clone(), context

    def key(self) -> str:
        """For caching what is computed from the whole model, which is the same only on one kind of CPU."""
        self._original()  # reading is what finds its files
        return digest(self.source.folder.describe(), self.max_context, resolve_targets(["cpu"]))

    def _original(self, display: Progress | None = None) -> tuple[ir.Model, int]:
        if not self._read:
            graph = read_graph(self.source, display or Progress(visible=False), self.max_context)
            self._read.append((graph, limit_context(graph, self.max_context)))
        return self._read[0]


def read_graph(source: Source, display: Progress, max_context: int | None = None) -> ir.Model:
    """Export a checkpoint or a GGUF file, or normalize an ONNX file."""
    if source.gguf_file:
        return read_gguf(source, display, max_context)
    if source.onnx_file:
        read_tokenizer_files(source.folder)  # a missing one is reported before the slow part
        return normalize(onnx_file.load_onnx(source.folder, source.onnx_file), source.folder, max_context, display)
    decoder, unknown = describe_checkpoint(source.folder)
    if unknown:
        display.note(f"config.json has fields that are no part of this architecture: {', '.join(unknown)}.")
    return export_checkpoint(decoder.for_context(max_context, display.note), source.folder, display.note)
