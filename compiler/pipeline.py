"""The stages of a build, in order."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from precast.compiler import onnx_file
from precast.compiler.auto import write_smallest
from precast.compiler.build import Build
from precast.compiler.calibration.text import GivenText, calibration_text_for
from precast.compiler.evaluate.meter import Meter, find_reference
from precast.compiler.evaluate.quality import Quality, require_within
from precast.compiler.evaluate.texts import Text
from precast.compiler.export.families import describe_checkpoint
from precast.compiler.model import Model, read_graph
from precast.compiler.options import Options
from precast.compiler.plan_writer import foreign_files
from precast.compiler.progress import Progress
from precast.compiler.relower import lower_again
from precast.compiler.source import find_source, read_tokenizer_files
from precast.compiler.staging import check_output, staged, workshop
from precast.compiler.weights import default_formats, quantized
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.plan import REPORT, Plan, is_plan
from precast.runtime.text import tokenizer
from precast.targets.registry import find_targets

PathLike = str | os.PathLike[str]


def compile_model(
    model: PathLike,
    output: PathLike | None = None,
    *,
    quant: str | None = None,
    targets: Sequence[str] = (),
    max_context: int | None = None,
    kv_dtype: str | None = None,
    calibrate: bool = False,
    calibration_text: PathLike | None = None,
    max_kld: float | None = None,
    evaluate: bool = True,
    revision: str | None = None,
    progress: bool = False,
) -> Path:
    """Build a plan, and return its folder. An earlier plan there is replaced only once the new one is whole.

    Args:
        model: A hub name, a checkpoint folder, an ONNX file with its tokenizer beside it, or a plan. A plan is
            lowered again from its own weights, and keeps its targets and options unless they are given.
        output: By default `artifacts/<model>-<quant>`, or the plan that was given.
        quant: `int8` (the default), `int4`, `fp8`, `none`, or `auto` for the smallest mix that meets `max_kld`.
            Weights that are already quantized keep their values.
        targets: What to build kernels for. The default is `cpu`, this machine's CPU.
        kv_dtype: `fp16` (the default) or `int8`, which holds about twice the tokens in the same memory.
        max_context: The most tokens in a prompt and its reply. By default, the model's limit.
        calibrate: Whether to fit the rounding to sample text, which takes minutes and loses less.
        calibration_text: A file of text, or of chats as JSON, to calibrate on. By default the model writes its own.
        max_kld: Raise `QualityError`, and replace nothing, if the mean KL divergence from the model is above this.
        evaluate: Whether to measure the loss, and keep the figures in the plan's `report.json`.
        revision: A branch, tag or commit of a hub model.
        progress: Whether to show progress on standard error.
    """
    started, display, chosen = time.monotonic(), Progress(progress), find_targets(targets)
    options = Options(
        quant=quant,
        max_context=max_context,
        kv_dtype=kv_dtype,
        calibrate=calibrate or calibration_text is not None,
        max_kld=max_kld,
        evaluate=evaluate,
    )
    if is_plan(Path(model)):
        if revision:
            raise OptionError(f"--revision is for hub models, and {model} is a plan. Leave it out.", field="revision")
        return _compile_plan(Path(model), Path(output or model), targets, options, display)
    quant, options = quant or "int8", options.for_new_plan()
    given = None if calibration_text is None else GivenText.read(Path(calibration_text))
    if output is not None:
        check_output(Path(output), foreign_files)
    source = find_source(model, revision, vet=describe_checkpoint, progress=progress)
    output = default_output(source.name, quant) if output is None else Path(output)
    build = Build(Model(source, max_context), chosen, options.recorded(given.digest if given else None), display)
    meter = Meter(build.model, Text.builtin(quick=max_kld is None), display)
    with staged(output, foreign_files) as staging, workshop(staging) as folder:
        if options.calibrate:
            build = replace(build, calibration=calibration_text_for(build, given, folder.parent))
        if quant == "auto" and max_kld is not None:
            quality: Quality | None = write_smallest(build, meter, max_kld, folder)
        else:
            build.write(folder, quant)
            quality = meter.measure(folder) if evaluate else None
        require_within(quality, max_kld, options.remedy())
        report: dict[str, Any] = {"name": source.name, "source": source.location, "revision": source.revision}
        report |= {"notes": display.notes, "quality": quality and asdict(quality)}
        report["seconds"] = round(time.monotonic() - started, 1)
        (folder / REPORT).write_text(json.dumps(report, indent=1) + "\n")
    return output


def _compile_plan(path: Path, output: Path, targets: Sequence[str], options: Options, display: Progress) -> Path:
    """Lower a plan again. Only a budget brings in its source, which may be gone."""
    if options.calibrate:
        raise OptionError(f"{path} is already rounded. To calibrate, compile from the model.", field="calibrate")
    if options.max_kld is None:
        return lower_again(path, output, targets, options.changes(), display)
    reference = find_reference(Plan(path), None, display)

    def gate(folder: Path) -> dict[str, Any]:
        model = replace(reference, max_context=Plan(folder).manifest.max_context)
        quality = Meter(model, Text.builtin(quick=False), display).measure(folder)
        require_within(quality, options.max_kld, "Raise the budget, or compile from the model with wider formats")
        return asdict(quality)

    return lower_again(path, output, targets, options.changes(), display, gate)


def export_model(
    model: PathLike, output: PathLike, *, quant: str = "none", revision: str | None = None, progress: bool = False
) -> Path:
    """Write `model.onnx`, its data and its tokenizer to the folder `output`, and return the ONNX file's path."""
    display = Progress(progress)
    if Options(quant=quant).quant == "auto":
        raise OptionError("--quant auto chooses by measuring plans. Use it with `precast compile`.", field="quant")
    check_output(Path(output), _foreign_to_export)
    source = find_source(model, revision, vet=describe_checkpoint, progress=progress)
    graph = read_graph(source, display)
    formats = default_formats(graph, quant)
    with quantized(graph, formats, display), staged(Path(output), _foreign_to_export) as folder:
        for name, content in read_tokenizer_files(source.folder).items():
            (folder / name).write_bytes(content)
        onnx_file.save_onnx(graph, folder, display)
    return Path(output) / onnx_file.MODEL_FILE


def ensure_plan(model: PathLike) -> Path:
    """The default plan for `model`, compiled unless one from the same files is already there."""
    source = find_source(model, None, vet=describe_checkpoint, progress=True)
    output = default_output(source.name, "int8")
    with suppress(PrecastError):
        plan = Plan(output)
        plan.choose_target()
        read_tokenizer_files(source.folder)  # so that a file which has appeared since counts as a change
        source.folder.used.update(name for name in plan.manifest.source if source.folder.has(name))
        if source.folder.describe() == plan.manifest.source:
            return output
    Progress(visible=True).say(f"Compiling {model} to {output}")
    return compile_model(model, output, evaluate=False, progress=True)


def default_output(name: str, quant: str) -> Path:
    """Where a plan goes unless told."""
    return Path("artifacts") / f"{name}-{quant}"


def _foreign_to_export(folder: Path) -> list[str]:
    names, model = [path.name for path in folder.iterdir()], folder / onnx_file.MODEL_FILE
    if not model.is_file():
        return names
    with model.open("rb") as file:
        ours = onnx_file.PRODUCER.encode() in file.read(32)
    own = (onnx_file.MODEL_FILE, onnx_file.DATA_FILE, *tokenizer.FILES) if ours else ()
    return [name for name in names if name not in own]
