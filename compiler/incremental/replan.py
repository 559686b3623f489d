"""Make a plan by the least work: none, new text files, new kernels, or the whole pipeline.

Every route gives the same bytes. The pipeline is imported only when it is needed, as loading TVM takes seconds.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec

from precast.compiler.frontend.tokenizer import checked_tokenizer_files, read_tokenizer_files
from precast.compiler.incremental.freshness import Change, all_changes
from precast.compiler.options import CompileOptions
from precast.compiler.plan.files import copy_plan
from precast.compiler.plan.ownership import foreign_to_plan
from precast.compiler.plan.staging import check_output, staged
from precast.compiler.progress import Progress
from precast.compiler.quantization.excerpts import tokenize_excerpts
from precast.compiler.source.adapter import BASE
from precast.compiler.source.find import identify, local_source, merged_name
from precast.compiler.source.kinds import TEXT_KINDS
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.plan.folder import Plan, is_plan, open_verified
from precast.runtime.plan.manifest import FileInfo


def make_plan(options: CompileOptions, progress: Progress, *, made_by_run: bool = False) -> Path:
    """Bring the plan that `options` describes up to date, and return its folder. Every plan is made through this."""
    if is_plan(path := Path(options.model)):
        plan = Plan(path)
        _prepare_dump(options, options.output or path)
        _build(options.for_plan(plan), options.output or path, progress, old=plan)
        return options.output or path

    options = options.for_model()
    options.recorded()  # an unreadable calibration text is refused before anything is downloaded
    output = options.output or default_output(options)
    check_output(output, foreign_to_plan)
    _prepare_dump(options, output)
    old, changes = _compare(output, options)
    for change in changes:
        progress.say(f"Rebuilding {output}. {change.kind.capitalize()}: {change.detail}")
    kinds = {change.kind for change in changes}

    if old and not changes:
        progress.say(f"{output} is up to date.")
    elif old and kinds <= set(TEXT_KINDS.values()) and _can_replace_text_files(old, options, kinds):
        _replace_text_files(old, options, made_by_run)
        progress.say("Reused the graph, the weights and the kernels.")
    elif old and kinds == {"targets"}:
        _build(replace(options.unmeasured(), dump_ir=None), output, progress, old=old)
        progress.say("Reused the graph and the weights.")
    else:
        _build(options, output, progress, made_by_run=made_by_run)
        progress.say_counts()
        return output
    progress.say_counts()
    if options.dump_ir:
        _build_only_to_dump(options, progress)
    return output


def default_output(options: CompileOptions) -> Path:
    """Return where a model's plan goes if no output is given."""
    name, _ = identify(options.model, options.revision)
    return Path("artifacts") / f"{merged_name(name, options.lora)}-{options.quant}"


def _build(
    options: CompileOptions, output: Path, progress: Progress, *, old: Plan | None = None, made_by_run: bool = False
) -> None:
    from precast.compiler.pipeline import build_plan

    build_plan(options, output, progress, old=old, made_by_run=made_by_run)


def _compare(output: Path, options: CompileOptions) -> tuple[Plan | None, list[Change]]:
    """Return the plan at `output`, if there is one that can be reused, and what has changed since it was built."""
    if not is_plan(output):
        return None, []
    try:
        old = open_verified(output)
        changes = all_changes(old, options)
    except PrecastError as error:  # the pipeline replaces a damaged plan, and can use a download made earlier
        return None, [Change("it cannot be checked", str(error))]
    if options.evaluate and not old.report.loss:
        changes.append(Change("quality", "it has not been measured"))
    return old, changes


def _can_replace_text_files(old: Plan, options: CompileOptions, kinds: set[str]) -> bool:
    """Return False if the new files may change the weights or the context, or may be those of an adapter's base."""
    has_base = any(name.startswith(BASE) for name in old.manifest.source)
    if options.calibrates or options.quant == "auto" or has_base or options.lora or old.manifest.pooling:
        return False
    if options.quant == "none" or "tokenizer" not in kinds:
        return True
    source = local_source(options.model, options.revision)
    assert source, "a hub model changes by its revision, never by its files"
    both = (old.tokenizer_files(), read_tokenizer_files(source.folder))
    before, after = (tokenize_excerpts(files, old.manifest.max_context) for files in both)
    return before == after


def _replace_text_files(old: Plan, options: CompileOptions, made_by_run: bool) -> None:
    source = local_source(options.model, options.revision)
    assert source, "a hub model changes by its revision, never by its files"
    tokenizer_files = checked_tokenizer_files(source, old.manifest.vocab_size)
    source_files = {name: info for name, info in old.manifest.source.items() if name not in TEXT_KINDS}
    for name in TEXT_KINDS.keys() & source.folder.used:
        source_files[name] = FileInfo.of(source.folder.file(name).read_bytes())
    report = msgspec.structs.replace(old.report.with_origin(source.origin), made_by_run=made_by_run)
    with staged(old.path, foreign_to_plan) as folder:
        copy_plan(old, folder, report, tokenizer_files=tokenizer_files, source_files=source_files, link=True)


def _prepare_dump(options: CompileOptions, output: Path) -> None:
    """Refuse a folder for `--dump-ir` that cannot be used, before any work is done."""
    if not options.dump_ir:
        return
    plans = [output, *filter(is_plan, [Path(options.model), options.dump_ir])]
    if holder := next((plan for plan in plans if options.dump_ir.resolve().is_relative_to(plan.resolve())), None):
        raise OptionError(f"--dump-ir would write into the plan {holder}. Choose another folder.", field="dump_ir")
    from precast.compiler.graph.dump import earlier_dump

    earlier_dump(options.dump_ir)


def _build_only_to_dump(options: CompileOptions, progress: Progress) -> None:
    """Run the stages that a shorter route skipped, for a plan that is then thrown away."""
    progress.say(f"Building again, only to dump the IR to {options.dump_ir}")
    if options.quant != "auto":
        options = options.unmeasured()
    with tempfile.TemporaryDirectory(prefix=".plan-", dir=options.dump_ir) as scratch:
        _build(options, Path(scratch, "plan"), progress)
