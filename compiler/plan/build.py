"""Write one model's plan into a folder, with given formats. A compile may do so several times, and keep one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precast.compiler.frontend.model import Model
from precast.compiler.frontend.tokenizer import checked_tokenizer_files
from precast.compiler.lower.program import Program, read_program
from precast.compiler.lower.regroup import regroup_weights
from precast.compiler.options import KV_DTYPES
from precast.compiler.plan.writer import PlanWriter
from precast.compiler.progress import Progress
from precast.compiler.quantization.weights import Calibration, Sequences, default_formats, quantized
from precast.quantize.formats import GROUP, Format
from precast.quantize.graph import find_weights
from precast.targets import ops
from precast.targets.interface import Target


@dataclass(frozen=True)
class Build:
    """All that a plan depends on besides its formats."""

    model: Model
    targets: Sequence[Target]
    options: dict[str, Any]  # as `plan.json` records them
    display: Progress
    calibration: Sequences = ()

    def write(self, folder: Path, formats: str | Mapping[str, Format]) -> None:
        """All but the report. `formats` is a `--quant`, or a format for each initializer to quantize."""
        (graph, context), source = self.model.read(self.display), self.model.source
        regroup_weights(graph)
        if isinstance(formats, str):
            chosen = default_formats(graph, formats)
        else:
            chosen = {weight: formats[weight.name] for weight in find_weights(graph.graph) if weight.name in formats}
        calibration = Calibration(self.calibration, self.model.key(), folder.parent) if self.calibration else None
        with quantized(graph, chosen, self.display, calibration):
            program = read_program(graph, context, KV_DTYPES[self.options["kv_dtype"]])
            _note_formats(program, self.display)
            plan = PlanWriter(folder, program, self.display)
            plan.write_tokenizer(checked_tokenizer_files(source, program.vocab_size))
            plan.write_targets(self.targets)
            plan.write_graph(graph)
            plan.write_manifest(source.folder.describe(), self.options, context)


def _note_formats(program: Program, display: Progress) -> None:
    matrices = {x: origin for x, origin in program.constants.items() if isinstance(x, ops.MatrixOperand)}
    if odd := sorted({size for x in matrices for size in (x.outputs, x.inputs) if size % GROUP}):
        display.note(f"Matrix sizes {', '.join(map(str, odd))} are padded with zeros to a multiple of {GROUP}.")
    if computed := sum(not origin.initializers for origin in matrices.values()):
        display.note(f"{computed} matrices are in a form that no kernel reads, so they are stored as float32.")
    used = {op.routing for op in program.calls if isinstance(op, ops.MoE)}
    if dense := sum(isinstance(op, ops.Route) and op.outputs[0] not in used for op in program.calls):
        display.note(f"{dense} mixtures are in a form that no kernel reads, so they run every expert for every token.")
