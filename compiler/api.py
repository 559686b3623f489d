"""The public functions of the compiler."""

import os
from collections.abc import Sequence
from pathlib import Path

from precast.compiler.incremental.replan import make_plan
from precast.compiler.options import CompileOptions
from precast.compiler.progress import Progress

PathLike = str | os.PathLike[str]


def compile_model(
    model: PathLike,
    output: PathLike | None = None,
    *,
    lora: PathLike | None = None,
    quant: str | None = None,
    targets: Sequence[str] = (),
    max_context: int | None = None,
    kv_dtype: str | None = None,
    calibrate: bool = False,
    calibration_text: PathLike | None = None,
    max_kld: float | None = None,
    min_cosine: float | None = None,
    min_agreement: float | None = None,
    max_size_mib: float | None = None,
    evaluate: bool = True,
    revision: str | None = None,
    dump_ir: PathLike | None = None,
    progress: bool = False,
) -> Path:
    """Build a plan, and return its folder. What is there already is reused, and replaced only by a whole plan.

    Args:
        model: A hub name, a checkpoint folder, a GGUF file, an ONNX file with its tokenizer beside it, or a plan. That
            is lowered again from its own weights, and keeps its targets and options unless they are given.
        output: By default `artifacts/<model>-<quant>`, or the plan that was given.
        lora: The folder of a peft adapter to merge into the model, which must be a checkpoint.
        quant: `int8` (the default), `int6`, `int5`, `int4`, `int3`, `fp8`, `none`, or `auto` for the smallest mix that
            meets `max_kld`, or the best one in `max_size_mib`. Weights that are already quantized keep their values.
        targets: What to build kernels for. The default is `cpu`, this machine's CPU.
        kv_dtype: `k16v8` (the default for quantized weights on x86) or `fp16`; `int8` or `int4` for more tokens.
        max_context: The most tokens in a prompt and its reply. By default, the model's limit.
        calibrate: Whether to fit the quantization to sample text, which takes minutes and loses less.
        calibration_text: A file of text, or of chats as JSON, to calibrate on. By default the model writes its own.
        max_kld: Raise `QualityError`, and replace nothing, if the mean KL divergence from the model is above this.
        min_cosine: The same for an embedder, if the mean cosine with the model's embeddings is below this.
        min_agreement: The same for a classifier or a reranker, if a smaller share of labels or orders is the model's.
        max_size_mib: The same if the weights would take more than this.
        evaluate: Whether to measure the loss, and keep the figures in the plan's `report.json`.
        revision: A branch, tag or commit of a hub model.
        dump_ir: A folder to write the IR to, as text, after each stage and pass.
        progress: Whether to show progress on standard error.
    """
    options = CompileOptions(
        model=os.fspath(model),
        revision=revision,
        lora=_path(lora),
        output=_path(output),
        quant=quant,
        targets=(targets,) if isinstance(targets, str) else tuple(targets),
        max_context=max_context,
        kv_dtype=kv_dtype,
        calibrate=calibrate,
        calibration_text=_path(calibration_text),
        evaluate=evaluate,
        max_kld=max_kld,
        min_cosine=min_cosine,
        min_agreement=min_agreement,
        max_size_mib=max_size_mib,
        dump_ir=_path(dump_ir),
    )
    return make_plan(options, Progress(progress))


def export_model(
    model: PathLike, output: PathLike, *, quant: str = "none", revision: str | None = None, progress: bool = False
) -> Path:
    """Write `model.onnx`, its data and its tokenizer to the folder `output`, and return the ONNX file's path."""
    from precast.compiler.plan.export import export_onnx

    options = CompileOptions(model=os.fspath(model), revision=revision, quant=quant)
    return export_onnx(options, Path(output), Progress(progress))


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
