"""Bring a plan up to date by the least work: none, new text files, new kernels, or the whole pipeline.

Every route gives the same bytes. The pipeline is imported only when it is needed, as loading TVM takes seconds.
"""

import os
from dataclasses import replace
from pathlib import Path

import msgspec

from precast.compiler.cache.entries import mark_used, plan_folder
from precast.compiler.frontend.tokenizer import checked_tokenizer_files
from precast.compiler.incremental.freshness import (
    TEXT_KINDS,
    Change,
    compiler_changes,
    open_whole,
    source_changes,
    spec_changes,
)
from precast.compiler.options import Options
from precast.compiler.plan.outputs import foreign_to_plan, write_report
from precast.compiler.plan.staging import check_output, staged
from precast.compiler.progress import Progress
from precast.compiler.source.find import hub_model_name, local_source
from precast.compiler.source.hub import HubError
from precast.compiler.spec import Spec
from precast.runtime.errors import PlanError, PrecastError
from precast.runtime.plan.folder import MANIFEST, TOKENIZER, Plan, is_plan
from precast.runtime.plan.manifest import FileInfo
from precast.targets.catalog import resolve_targets


def update_plan(spec: Spec, display: Progress) -> Path:
    """Returns the plan's folder."""
    resolve_targets(spec.targets)
    if is_plan(Path(spec.model)):
        from precast.compiler.pipeline import compile_plan

        return compile_plan(spec, display)
    spec.recorded_options()  # so that bad options are refused before anything is downloaded
    output = spec.output_for(_identify(spec)[0])
    check_output(output, foreign_to_plan)
    old, changes = _compare(spec, output)
    if old and not changes:
        display.say(f"{output} is up to date.")
        return output
    for change in changes:
        display.say(f"Rebuilding {output}. {str(change)[:1].upper()}{str(change)[1:]}")
    kinds = {change.kind for change in changes}
    follows_text = spec.options.calibrate or spec.options.quant == "auto"  # the tokenizer then shapes the weights
    if old and kinds <= set(TEXT_KINDS.values()) and not follows_text and "base" not in old.report:
        _replace_text_files(old, spec)
        display.say("Reused the graph, the weights and the kernels.")
    elif old and kinds == {"targets"}:
        from precast.compiler.plan.restore import lower_again

        lower_again(old, output, resolve_targets(spec.targets), {}, display)
        display.say("Reused the graph and the weights.")
    else:
        from precast.compiler.pipeline import build_plan

        build_plan(spec, output, display)
    display.say_counts()
    return output


def ensure_plan(model: str) -> Path:
    """Return a fresh plan of `model` for `run`: in the default folder, or in the cache if that folder is taken."""
    spec = Spec(model=model, options=Options(evaluate=False), for_run=True)
    name, location = _identify(spec)
    default = spec.output_for(name)
    cached = plan_folder(name, location, spec.revision)
    for path in (default, cached):
        if _can_answer_for(path, spec):
            mark_used(cached)
            return path
    output = default if not default.exists() or _run_made(default, spec) else cached
    (display := Progress(visible=True)).say(f"Compiling {model} to {output}")
    return update_plan(replace(spec, output=output), display)


def _can_answer_for(path: Path, spec: Spec) -> bool:
    try:
        (plan := Plan(path)).choose_target()
    except PlanError:
        return False
    try:
        return not (compiler_changes(plan) or source_changes(plan, spec.model, spec.revision))
    except HubError:  # a hub that is out of reach is no reason not to answer
        return _names_same_source(plan, spec)


def _run_made(path: Path, spec: Spec) -> bool:
    """Whether the folder holds a plan that `run` made for this model, and that `compile` has not changed since."""
    try:
        plan = Plan(path)
    except PlanError:
        return False
    return bool(plan.report.get("made_by_run")) and _names_same_source(plan, spec)


def _names_same_source(plan: Plan, spec: Spec) -> bool:
    built_from = plan.report.get("source"), plan.report.get("requested_revision")
    return built_from == (_identify(spec)[1], spec.revision)


def _identify(spec: Spec) -> tuple[str, str]:
    """Return the model's name and its location, found without a download."""
    source = local_source(spec.model, spec.revision)
    return (source.name, source.location) if source else (hub_model_name(spec.model), spec.model)


def _compare(spec: Spec, output: Path) -> tuple[Plan | None, list[Change]]:
    if not is_plan(output):
        return None, []
    try:
        changes = spec_changes(old := open_whole(output), spec)
    except PrecastError as error:  # the pipeline replaces a damaged plan, and can use a download made earlier
        return None, [Change("it cannot be checked", str(error))]
    if spec.options.evaluate and not old.report.get("quality"):
        changes.append(Change("quality", "it has not been measured"))
    return old, changes


def _replace_text_files(old: Plan, spec: Spec) -> None:
    source, manifest = local_source(spec.model, spec.revision), old.manifest
    assert source is not None
    texts = {f"{TOKENIZER}/{name}": text for name, text in checked_tokenizer_files(source, manifest.vocab_size).items()}
    kept = {name: info for name, info in manifest.files.items() if not name.startswith(f"{TOKENIZER}/")}
    inputs = {name: info for name, info in manifest.source.items() if name not in TEXT_KINDS}
    inputs |= {
        name: FileInfo.of(source.folder.file(name).read_bytes()) for name in TEXT_KINDS if name in source.folder.used
    }
    files = kept | {name: FileInfo.of(text) for name, text in texts.items()}
    with staged(old.path, foreign_to_plan) as folder:
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name in texts:
                (folder / name).write_bytes(texts[name])
            else:
                _link_or_copy(old, name, folder / name)
        manifest = msgspec.structs.replace(
            manifest, source=dict(sorted(inputs.items())), files=dict(sorted(files.items()))
        )
        (folder / MANIFEST).write_bytes(manifest.encode())
        write_report(folder, {**old.report, **source.record(), "made_by_run": spec.for_run})


def _link_or_copy(plan: Plan, name: str, destination: Path) -> None:
    """From the open file, which is the one that was checked even if another build has since replaced the plan."""
    descriptor = plan.descriptor(name)
    try:
        # With `src_dir_fd`, which an absolute path ignores, Python links what the path leads to.
        os.link(f"/proc/self/fd/{descriptor}", destination, src_dir_fd=descriptor)
    except OSError:
        destination.write_bytes(plan.map(name))
