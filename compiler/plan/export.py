"""Write a model as a folder of ONNX. This is apart from the pipeline, whose import of TVM takes seconds."""

from pathlib import Path

from precast.compiler.frontend.checkpoint.families import describe_checkpoint
from precast.compiler.frontend.model import Model, read_graph
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.graph.context import MAX_POSITIONS, ContextLimits
from precast.compiler.graph.export_folder import MODEL_FILE
from precast.compiler.graph.onnx_file import save_onnx
from precast.compiler.options import CompileOptions
from precast.compiler.plan.files import write_files
from precast.compiler.plan.ownership import foreign_to_export
from precast.compiler.plan.staging import check_output, staged
from precast.compiler.progress import Progress
from precast.compiler.quantization.weights import default_formats, quantized
from precast.compiler.source.find import find_source
from precast.runtime.errors import OptionError


def export_onnx(options: CompileOptions, output: Path, progress: Progress) -> Path:
    """Run the stages as far as the quantized graph, write that to `output`, and return the ONNX file's path."""
    if options.quant == "auto":
        raise OptionError(
            "--quant auto chooses for a plan's size or loss. Use it with `precast compile`.", field="quant"
        )
    check_output(output, foreign_to_export)
    source = find_source(options.model, options.revision, vet=describe_checkpoint, progress=progress.visible)
    graph = read_graph(source, progress)
    formats = default_formats(graph, options.quant or "none")
    limits = ContextLimits.from_metadata(graph.metadata_props)  # an export's context is not cut, and may be unstated
    model = Model(source, graph, limits.default if limits else MAX_POSITIONS)
    with quantized(model, graph, formats, progress), staged(output, foreign_to_export) as folder:
        write_files(folder, read_tokenizer_files(source.folder))
        save_onnx(graph, folder, progress)
    return output / MODEL_FILE
