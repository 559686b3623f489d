"""The public functions of the compiler."""

import os
from collections.abc import Sequence
from pathlib import Path

from precast.compiler.incremental.replan import update_plan
from precast.compiler.options import Options
from precast.compiler.progress import Progress
from precast.compiler.spec import Spec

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
    """Build a plan, and return its folder. What is there already is reused, and replaced only by a whole plan.

    Args:
        model: A hub name, a checkpoint folder, a GGUF file, an ONNX file with its tokenizer beside it, or a plan. That
            is lowered again from its own weights, and keeps its targets and options unless they are given.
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
    options = Options(
        quant=quant,
        max_context=max_context,
        kv_dtype=kv_dtype,
        calibrate=calibrate or calibration_text is not None,
        max_kld=max_kld,
        evaluate=evaluate,
    )
    spec = Spec(
        model=os.fspath(model),
        output=None if output is None else Path(output),
        revision=revision,
        targets=(targets,) if isinstance(targets, str) else tuple(targets),
        options=options,
        calibration_text=None if calibration_text is None else Path(calibration_text),
    )
    return update_plan(spec, Progress(progress))


def export_model(
    model: PathLike, output: PathLike, *, quant: str = "none", revision: str | None = None, progress: bool = False
) -> Path:
    """Write `model.onnx`, its data and its tokenizer to the folder `output`, and return the ONNX file's path."""
    from precast.compiler.pipeline import export_onnx

    return export_onnx(os.fspath(model), Path(output), quant, revision, Progress(progress))
