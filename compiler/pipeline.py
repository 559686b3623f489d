"""The stages of a build, in order. Each one takes what it can from the cache."""

import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import msgspec

from precast.compiler.evaluate.evaluator import Evaluator, find_reference
from precast.compiler.evaluate.limits import require_limits
from precast.compiler.evaluate.texts import Text
from precast.compiler.evaluate.trials import TrialPlans
from precast.compiler.frontend.checkpoint.families import describe_checkpoint
from precast.compiler.frontend.model import Model, read_model
from precast.compiler.graph.dump import IrDump
from precast.compiler.graph.pooling import read_task
from precast.compiler.lower.program import read_program
from precast.compiler.lower.regroup import regroup_weights
from precast.compiler.options import DEFAULT_KV_DTYPES, KV_DTYPES, CompileOptions
from precast.compiler.plan.files import write_report
from precast.compiler.plan.kernels import generate_code
from precast.compiler.plan.notes import note_slow_paths
from precast.compiler.plan.ownership import foreign_to_plan
from precast.compiler.plan.restore import RestoredModel, restore_model
from precast.compiler.plan.self_test import write_self_test
from precast.compiler.plan.staging import staged, with_scratch
from precast.compiler.plan.writer import pack_weights, write_plan
from precast.compiler.progress import Progress
from precast.compiler.quantization.choose import choose_recipe
from precast.compiler.quantization.recipe import Recipe, apply_recipe
from precast.compiler.source.find import find_source
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.report import PooledQuality, Quality, Report
from precast.targets.registry import find_targets


def build_plan(
    options: CompileOptions, output: Path, progress: Progress, *, old: Plan | None = None, made_by_run: bool = False
) -> None:
    """Build a plan at `output`, from the model that `options` names or else from the weights of the plan `old`."""
    started = time.monotonic()
    find_targets(options.targets)  # a missing toolchain is reported before anything is downloaded

    # 1. Find the model, on disk or on the hub.
    source = old or find_source(
        options.model, options.revision, vet=describe_checkpoint, progress=progress.visible, lora=options.lora
    )

    with staged(output, foreign_to_plan) as staging, with_scratch(staging) as (folder, scratch):
        # 2. Read it as a canonical ONNX graph, whose weights stay on disk.
        if isinstance(source, Plan):
            model: Model | RestoredModel = restore_model(source, options.max_context)
        else:
            model = read_model(source, options.max_context, progress)
        options.check_task(read_task(model.graph)[0])

        def compile_into(folder: Path, recipe: Recipe, options: CompileOptions, progress: Progress) -> None:
            """Run stages 3 to 6. Calibration and `--quant auto` run them too, for plans that they throw away."""
            dump = IrDump(options.dump_ir)
            graph = model.copy_graph()
            dump.graph("read", graph)

            # 3. Quantize. This rewrites the graph; each weight's numbers are computed when stage 5 reads them.
            quantizing: AbstractContextManager[None] = nullcontext()  # a plan's weights are quantized already
            if isinstance(model, Model):
                regroup_weights(graph)
                dump.graph("regrouped", graph)
                quantizing = apply_recipe(model, graph, recipe, scratch, progress)
            with quantizing:
                dump.graph("quantized", graph)

                # 4. Lower the graph to fused operations, which are the same for every target.
                kv_dtype = KV_DTYPES[str(options.kv_dtype)]
                program = read_program(graph, model.max_context, kv_dtype, dump.stage("ops"))
                note_slow_paths(program, progress)
                tokenizer_files = model.tokenizer_files(program.vocab_size)

                # 5. Pack the weights, and generate each target's kernels. The weights go first, so that a damaged one
                # or a full disk is reported at once: LLVM aborts the process if it cannot write.
                targets = find_targets(options.targets)
                layouts = pack_weights(folder, program, targets, progress)
                libraries = [
                    generate_code(program, target, folder, progress, dump.stage(target.name))
                    for target in progress.track("Building kernels", targets)
                ]

                # 6. Write the libraries, the graph, the tokenizer, the manifest and any self-test.
                write_plan(folder, model, graph, program, layouts, libraries, tokenizer_files, options.recorded(old))
                write_self_test(folder, program)

        evaluator = _evaluator_for(options, model if isinstance(model, Model) else model.plan, progress)
        recipe = Recipe("none")
        if isinstance(model, Model):
            trials = TrialPlans(model, options, compile_into, evaluator, scratch, progress)
            recipe = choose_recipe(model, options, trials, scratch, progress)
        compile_into(folder, recipe, options, progress)

        # 7. Evaluate the plan against the model. One that misses a limit replaces nothing.
        quality = evaluator.measure(folder) if evaluator else None
        if isinstance(source, Plan):
            report = _carried_report(source, options, quality)
        else:
            report = Report(
                name=source.name,
                made_by_run=made_by_run,
                notes=tuple(progress.notes),
                fully_measured=bool(options.budgets),
                cache=progress.counts,
                seconds=round(time.monotonic() - started, 1),
            ).with_origin(source.origin)
            report = report.with_loss(quality)
        write_report(folder, report)
        require_limits(Plan(folder), options, output, lowered_again=old is not None)


def _evaluator_for(options: CompileOptions, built_from: Model | Plan, progress: Progress) -> Evaluator | None:
    """Return an evaluator, if the options ask for one. A plan that is lowered again is compared with its source."""
    if not options.evaluate:
        return None
    if isinstance(built_from, Plan):
        built_from = find_reference(built_from, None, progress, options.max_context)
    return Evaluator(built_from, Text.builtin() if options.budgets else Text.quick(built_from.pools), progress)


def _carried_report(old: Plan, options: CompileOptions, quality: Quality | PooledQuality | None) -> Report:
    """Return the report of a plan lowered again from `old`. Its figures hold unless the cache's loss changed."""
    report = msgspec.structs.replace(old.report, made_by_run=False)
    if quality:
        return msgspec.structs.replace(report.with_loss(quality), fully_measured=True)
    kv_dtypes = {options.kv_dtype, old.manifest.options["kv_dtype"]}
    if len(kv_dtypes) > 1 and kv_dtypes != set(DEFAULT_KV_DTYPES):
        return report.with_loss(None)
    return report
