"""Find or make the plan for a MODEL that was given to `run`."""

from dataclasses import replace
from pathlib import Path

from precast.compiler.cache.entries import mark_used, plan_folder
from precast.compiler.incremental.freshness import compiler_changes, source_changes
from precast.compiler.incremental.replan import default_output, make_plan
from precast.compiler.options import CompileOptions
from precast.compiler.progress import Progress
from precast.compiler.source.find import identify
from precast.compiler.source.hub import HubError
from precast.runtime.errors import PlanError
from precast.runtime.plan.folder import Plan


def ensure_plan(model: str) -> Path:
    """Return a fresh plan of `model`: in the default folder, or in the cache if that folder is taken."""
    options = CompileOptions(model=model, evaluate=False).for_model()
    default = default_output(options)
    cached = plan_folder(*identify(options.model, options.revision), options.revision)
    for path in (default, cached):
        if _can_answer_for(path, options):
            mark_used(cached)
            return path
    output = default if not default.exists() or _was_made_by_run(default, options) else cached
    progress = Progress(visible=True)
    progress.say(f"Compiling {model} to {output}")
    return make_plan(replace(options, output=output), progress, made_by_run=True)


def _can_answer_for(path: Path, options: CompileOptions) -> bool:
    """Return whether the folder holds a fresh plan of this model that runs here, whatever its options."""
    try:
        plan = Plan(path)
        plan.choose_target()
    except PlanError:
        return False
    try:
        return not (compiler_changes(plan) or source_changes(plan, options.model, options.revision))
    except HubError:  # a hub that is out of reach is no reason not to answer
        return _names_same_source(plan, options)


def _was_made_by_run(path: Path, options: CompileOptions) -> bool:
    """Return whether the folder holds a plan that `run` made for this model, and that `compile` has not changed."""
    try:
        plan = Plan(path)
    except PlanError:
        return False
    return plan.report.made_by_run and _names_same_source(plan, options)


def _names_same_source(plan: Plan, options: CompileOptions) -> bool:
    _, location = identify(options.model, options.revision)
    return plan.report.source == location and plan.report.requested_revision == options.revision
