"""The stages of a build, in order."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from precast.compiler.evaluate.meter import Meter, find_reference
from precast.compiler.evaluate.quality import Quality, QualityError, require_within
from precast.compiler.evaluate.texts import Text
from precast.compiler.frontend.checkpoint.families import describe_checkpoint
from precast.compiler.frontend.model import Model, read_graph
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.graph import onnx_file
from precast.compiler.graph.export_folder import MODEL_FILE
from precast.compiler.incremental.freshness import missed_limits
from precast.compiler.options import Options
from precast.compiler.plan.build import Build
from precast.compiler.plan.outputs import foreign_to_export, foreign_to_plan, write_report
from precast.compiler.plan.restore import lower_again
from precast.compiler.plan.staging import check_output, staged, workshop
from precast.compiler.progress import Progress
from precast.compiler.quantization.auto import write_smallest
from precast.compiler.quantization.calibration.text import GivenText, calibration_text_for
from precast.compiler.quantization.weights import default_formats, quantized
from precast.compiler.source.find import find_source
from precast.compiler.spec import Spec
from precast.runtime.errors import OptionError
from precast.runtime.plan.folder import Plan
from precast.targets.registry import find_targets


def build_plan(spec: Spec, output: Path, display: Progress) -> None:
    """Export, calibrate, quantize, lower, build, measure and gate. Each stage takes what it can from the cache."""
    started, options, targets = time.monotonic(), spec.options.for_new_plan(), find_targets(spec.targets)
    given = GivenText(spec.calibration_text, spec.calibration_content or "") if spec.calibration_text else None
    source = find_source(spec.model, spec.revision, vet=describe_checkpoint, progress=display.visible)
    build = Build(Model(source, options.max_context), targets, spec.recorded_options(), display)
    meter = Meter(build.model, Text.builtin(quick=options.max_kld is None), display)
    with staged(output, foreign_to_plan) as staging, workshop(staging) as folder:
        build.model.read(display)  # the one reading that has notes and progress to show
        if options.calibrate:
            build = replace(build, calibration=calibration_text_for(build, given, folder.parent))
        if options.quant == "auto" and options.max_kld is not None:
            quality: Quality | None = write_smallest(build, meter, options.max_kld, folder)
        else:
            build.write(folder, str(options.quant))
            quality = meter.measure(folder) if options.evaluate else None
        require_within(quality, options.max_kld, options.remedy())
        report = {
            "name": source.name,
            **source.record(),
            "made_by_run": spec.for_run,
            "notes": display.notes,
            "quality": quality and asdict(quality),
            "fully_measured": options.max_kld is not None,
            "cache": display.counts,
            "seconds": round(time.monotonic() - started, 1),
        }
        write_report(folder, report)
        for missed in missed_limits(Plan(folder), spec):
            raise QualityError(f"{output} was not written: {missed.detail}. Raise the limit, or use a smaller format.")


def compile_plan(spec: Spec, display: Progress) -> Path:
    """Lower a plan again, with any targets added. Only a budget brings in its source, which may be gone."""
    path, options = Path(spec.model), spec.options
    old, output = Plan(path), spec.output or path
    targets = [*(target.name for target in old.manifest.targets), *spec.targets]
    if spec.revision:
        raise OptionError(f"--revision is for hub models, and {path} is a plan. Leave it out.", field="revision")
    if options.calibrate:
        raise OptionError(f"{path} is already rounded. To calibrate, compile from the model.", field="calibrate")
    if options.max_kld is None:
        return lower_again(old, output, targets, options.changes(), display)
    reference = find_reference(old, None, display)

    def gate(folder: Path) -> dict[str, Any]:
        model = replace(reference, max_context=Plan(folder).manifest.max_context)
        quality = Meter(model, Text.builtin(quick=False), display).measure(folder)
        require_within(quality, options.max_kld, "Raise the budget, or compile from the model with wider formats")
        return asdict(quality)

    return lower_again(old, output, targets, options.changes(), display, gate)


def export_onnx(model: str, output: Path, quant: str, revision: str | None, display: Progress) -> Path:
    """The stages as far as the quantized graph."""
    if Options(quant=quant).quant == "auto":
        raise OptionError("--quant auto chooses by measuring plans. Use it with `precast compile`.", field="quant")
    check_output(output, foreign_to_export)
    source = find_source(model, revision, vet=describe_checkpoint, progress=display.visible)
    graph = read_graph(source, display)
    formats = default_formats(graph, quant)
    with quantized(graph, formats, display), staged(output, foreign_to_export) as folder:
        for name, content in read_tokenizer_files(source.folder).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        onnx_file.save_onnx(graph, folder, display)
    return output / MODEL_FILE
