"""The stages of a build, in order."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Integral
from pathlib import Path

import onnx_ir as ir

from precast.compiler import onnx_file
from precast.compiler.export.checkpoint import Checkpoint
from precast.compiler.export.families import describe_checkpoint
from precast.compiler.lower.program import KV_DTYPES, Program, read_program
from precast.compiler.normalize.context import limit_context
from precast.compiler.normalize.fold import fold_constants
from precast.compiler.plan_writer import PlanWriter, foreign_files
from precast.compiler.progress import Progress
from precast.compiler.relower import lower_again
from precast.compiler.source import Source, find_source, read_tokenizer_files
from precast.compiler.staging import check_output, staged
from precast.quantize.formats import GROUP, QuantizeError, Weights
from precast.quantize.graph import GraphQuantizer, Weight, default_format, find_weights
from precast.quantize.rounding import round_matrix
from precast.runtime import hardware
from precast.runtime.errors import ModelError, OptionError, PrecastError
from precast.runtime.params import check_number
from precast.runtime.plan import Plan, is_plan
from precast.runtime.text import tokenizer
from precast.targets import ops
from precast.targets.registry import find_targets

QUANTS = ("none", "int8", "int4", "fp8")
PathLike = str | os.PathLike[str]


def compile_model(
    model: PathLike,
    output: PathLike | None = None,
    *,
    quant: str | None = None,
    targets: Sequence[str] = (),
    max_context: int | None = None,
    kv_dtype: str | None = None,
    revision: str | None = None,
    progress: bool = False,
) -> Path:
    """Build a plan, and return its folder. An earlier plan there is replaced only once the new one is whole.

    Args:
        model: A hub name, a checkpoint folder, an ONNX file with its tokenizer beside it, or a plan. A plan is
            lowered again from its own weights, and keeps its targets and options unless they are given.
        output: By default `artifacts/<model>-<quant>`, or the plan that was given.
        quant: `int8` (the default), `int4`, `fp8` or `none`. Weights that are already quantized keep their values.
        targets: What to build kernels for. The default is `cpu`, this machine's CPU.
        kv_dtype: `fp16` (the default) or `int8`, which holds about twice the tokens in the same memory.
        max_context: The most tokens in a prompt and its reply. By default, the model's limit.
        revision: A branch, tag or commit of a hub model.
        progress: Whether to show progress on standard error.
    """
    started, display, chosen = time.monotonic(), Progress(progress), find_targets(targets)
    _check_options(quant, max_context, kv_dtype)
    if is_plan(Path(model)):
        if revision:
            raise OptionError(f"--revision is for hub models, and {model} is a plan. Leave it out.", field="revision")
        changes = {"quant": quant, "max_context": max_context, "kv_dtype": kv_dtype}
        return lower_again(Path(model), Path(output or model), targets, changes, display)
    quant, kv_dtype = quant or "int8", kv_dtype or "fp16"
    if output is not None:
        check_output(Path(output), foreign_files)
    source = find_source(model, revision, vet=describe_checkpoint, progress=progress)
    output = default_output(source.name, quant) if output is None else Path(output)
    graph = _read_graph(source, display)
    context = limit_context(graph, max_context)
    with _quantized(graph, quant), staged(output, foreign_files) as folder:
        program = read_program(graph, context, KV_DTYPES[kv_dtype])
        _note_formats(program, display)
        plan = PlanWriter(folder, program, display)
        plan.write_tokenizer(_checked_tokenizer_files(source, program.vocabulary))
        plan.write_targets(chosen)
        plan.write_graph(graph)
        plan.write_manifest(
            source.folder.describe(), {"quant": quant, "max_context": max_context, "kv_dtype": kv_dtype}, context
        )
        origin = {"name": source.name, "source": source.location, "revision": source.revision}
        plan.write_report({**origin, "notes": display.notes, "seconds": round(time.monotonic() - started, 1)})
    return output


def export_model(
    model: PathLike, output: PathLike, *, quant: str = "none", revision: str | None = None, progress: bool = False
) -> Path:
    """Write `model.onnx`, its data and its tokenizer to the folder `output`, and return the ONNX file's path."""
    display = Progress(progress)
    _check_options(quant, None, None)
    check_output(Path(output), _foreign_to_export)
    source = find_source(model, revision, vet=describe_checkpoint, progress=progress)
    graph = _read_graph(source, display)
    with _quantized(graph, quant), staged(Path(output), _foreign_to_export) as folder:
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
    return compile_model(model, output, progress=True)


def default_output(name: str, quant: str) -> Path:
    """Where a plan goes unless told."""
    return Path("artifacts") / f"{name}-{quant}"


def _check_options(quant: str | None, max_context: int | None, kv_dtype: str | None) -> None:
    if kv_dtype not in (None, *KV_DTYPES):
        raise OptionError(f"There is no KV type '{kv_dtype}'. Choose from {', '.join(KV_DTYPES)}.", field="kv_dtype")
    if quant not in (None, *QUANTS):
        raise OptionError(f"There is no quantization '{quant}'. Choose from {', '.join(QUANTS)}.", field="quant")
    if max_context is not None:
        check_number("max_context", max_context, Integral, 2)


def _read_graph(source: Source, display: Progress) -> ir.Model:
    if source.onnx_file:
        model = onnx_file.load_onnx(source.folder, source.onnx_file)
        fold_constants(model)
        return model
    decoder, unknown = describe_checkpoint(source.folder)
    if unknown:
        display.note(f"config.json has fields that are no part of this architecture: {', '.join(unknown)}.")
    return decoder.export(Checkpoint(source.folder))


@contextmanager
def _quantized(model: ir.Model, quant: str) -> Iterator[None]:
    """Rewrite the graph. Its weights are rounded as the block reads them."""
    with ThreadPoolExecutor(hardware.usable_cpus()) as workers:
        quantizer = GraphQuantizer(model.graph)
        for weight in find_weights(model.graph) if quant != "none" else ():
            format = default_format(weight, quant)
            quantizer.replace(weight, format, partial(_round, weight, format, workers))
        try:
            yield
        except QuantizeError as error:
            raise ModelError(f"{error}. Use an undamaged copy of the model.") from error


def _round(weight: Weight, format: str, workers: Executor) -> Weights:
    return round_matrix(weight.read(), format, workers)


def _note_formats(program: Program, display: Progress) -> None:
    matrices = {x: origin for x, origin in program.constants.items() if isinstance(x, ops.Matrix)}
    if odd := sorted({size for x in matrices for size in (x.outputs, x.inputs) if size % GROUP}):
        display.note(f"Matrix sizes {', '.join(map(str, odd))} are padded with zeros to a multiple of {GROUP}.")
    if computed := sum(not origin.initializers for origin in matrices.values()):
        display.note(f"{computed} matrices are in a form that no kernel reads, so they are stored as float32.")


def _checked_tokenizer_files(source: Source, vocabulary: int) -> dict[str, bytes]:
    """A plan that could not be opened, or could not chat, should fail now and not when it is deployed."""
    files = read_tokenizer_files(source.folder)
    loaded = tokenizer.Tokenizer(files)
    if loaded.has_chat_template:
        _ = loaded.chat_template
    if loaded.num_ordinary_tokens > vocabulary:
        raise ModelError(
            f"tokenizer.json has {loaded.num_ordinary_tokens:,} tokens and the model only {vocabulary:,}. "
            "Use the model's own tokenizer."
        )
    return files


def _foreign_to_export(folder: Path) -> list[str]:
    names, model = [path.name for path in folder.iterdir()], folder / onnx_file.MODEL_FILE
    if not model.is_file():
        return names
    with model.open("rb") as file:
        ours = onnx_file.PRODUCER.encode() in file.read(32)
    own = (onnx_file.MODEL_FILE, onnx_file.DATA_FILE, *tokenizer.FILES) if ours else ()
    return [name for name in names if name not in own]
