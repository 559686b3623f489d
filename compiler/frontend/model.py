"""Read a source of any kind as a canonical graph."""

from dataclasses import dataclass

import onnx_ir as ir

from precast.compiler.cache.entries import digest
from precast.compiler.frontend.checkpoint.families import describe_checkpoint
from precast.compiler.frontend.checkpoint.read import export_checkpoint
from precast.compiler.frontend.gguf import read_gguf
from precast.compiler.frontend.head import add_head
from precast.compiler.frontend.onnx.foreign import normalize
from precast.compiler.frontend.tokenizer import checked_tokenizer_files, read_tokenizer_files
from precast.compiler.graph.context import limit_context
from precast.compiler.graph.onnx_file import load_onnx
from precast.compiler.graph.pooling import read_task
from precast.compiler.progress import Progress
from precast.compiler.source.find import Source
from precast.compiler.source.kinds import TEXT_KINDS
from precast.runtime.plan.manifest import FileInfo
from precast.targets.catalog import resolve_targets


@dataclass(frozen=True)
class Model:
    """A source and its canonical graph, which is limited to `max_context` positions."""

    source: Source
    graph: ir.Model
    max_context: int

    @property
    def pools(self) -> bool:
        """Whether the model gives one row for each text, and so cannot generate."""
        return read_task(self.graph)[0] != "generate"

    def copy_graph(self) -> ir.Model:
        """Return a graph that a stage may rewrite. It shares the weights."""
        return self.graph.clone()

    def tokenizer_files(self, vocab_size: int) -> dict[str, bytes]:
        """Return the tokenizer's files, checked to load and to fit the vocabulary."""
        return checked_tokenizer_files(self.source, vocab_size)

    def source_files(self) -> dict[str, FileInfo]:
        """Return the size and hash of each file used so far, or raise if one has changed since."""
        return self.source.folder.describe()

    def weights_key(self) -> str:
        """Return the key for results that the graph and its weights alone decide, on any machine."""
        return digest({name: x for name, x in self.source_files().items() if name not in TEXT_KINDS}, self.max_context)

    def cache_key(self) -> str:
        """Return the key for results computed from the whole model, which are the same only on one kind of CPU."""
        return digest(self.source_files(), self.max_context, resolve_targets(["cpu"]))


def read_model(source: Source, max_context: int | None = None, progress: Progress | None = None) -> Model:
    """Read a source, with `max_context` positions or else the model's default."""
    graph = read_graph(source, progress or Progress(visible=False), max_context)
    return Model(source, graph, int(limit_context(graph, max_context)))


def read_graph(source: Source, progress: Progress, max_context: int | None = None) -> ir.Model:
    """Export a checkpoint or a GGUF file, or normalize an ONNX file."""
    if source.gguf_file:
        return read_gguf(source, progress, max_context)
    if source.onnx_file:
        read_tokenizer_files(source.folder)  # a missing one is reported before the slow part
        graph = normalize(load_onnx(source.folder, source.onnx_file), source.folder, max_context, progress)
        return add_head(graph, source.folder, progress.note)
    decoder, unknown = describe_checkpoint(source.folder)
    if unknown:
        progress.note(f"config.json has fields that are no part of this architecture: {', '.join(unknown)}.")
    graph = export_checkpoint(decoder.for_context(max_context, progress.note), source.folder, progress.note)
    return add_head(graph, source.folder, progress.note)
