"""Find or make the plan for a MODEL that was given to `run`, `serve` or `bench`, and list those that were made."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from precast.compiler.cache import usage
from precast.compiler.cache.entries import PLANS, mark_used, plan_folder
from precast.compiler.incremental.freshness import compiler_changes, source_changes
from precast.compiler.incremental.replan import default_output, make_plan
from precast.compiler.options import CompileOptions
from precast.compiler.plan.files import copy_plan
from precast.compiler.plan.ownership import foreign_to_plan
from precast.compiler.plan.staging import staged
from precast.compiler.progress import Progress
from precast.compiler.source.find import identify
from precast.compiler.source.hub import HubError, from_address
from precast.runtime.errors import OptionError, PlanError
from precast.runtime.plan.folder import Plan

Build = Callable[[CompileOptions], object]


@dataclass(frozen=True)
class CachedPlan:
    """A plan in the cache. A damaged one has no `quant`, and its folder's name as its `model`."""

    model: str
    quant: str | None
    task: str | None
    bytes: int
    last_used: datetime
    path: Path

    def is_named(self, given: str) -> bool:
        """Return whether this is what a user means by a MODEL, which may be gone, or by a plan's folder."""
        places = [self.path, *([Path(self.model)] if Path(self.model).is_absolute() else [])]
        is_here = Path(given).expanduser().resolve() in [place.resolve() for place in places]
        return is_here or from_address(given, None)[0] == self.model


def ensure_plan(model: str, quant: str | None, *, in_default_folder: bool = False, build: Build | None = None) -> Path:
    """Return a fresh plan of `model`: one that is in the default folder already, or else one in the cache.

    With `in_default_folder`, that folder gets the plan too, unless it holds another. `build` makes a missing plan.
    """
    if quant == "auto":
        raise OptionError(
            f"--quant auto needs a budget. Build a plan with `precast compile {model} --quant auto --max-size-mib N`.",
            field="quant",
        )
    options = CompileOptions(model=model, quant=quant, evaluate=False).for_model()
    default = default_output(options)
    cached = plan_folder(*identify(options.model, options.revision), options.revision, str(options.quant))
    mark_used(cached)
    if _can_answer_for(default, options, quant):
        return default
    in_default_folder = in_default_folder and (not default.exists() or _was_made_by_run(default, options))
    output = default if in_default_folder and not _can_create(cached.parent) else cached
    if not _can_answer_for(cached, options, quant):
        progress = Progress(visible=True)
        progress.say(f"Compiling {model} to {output}")
        (build or (lambda own: make_plan(own, progress, made_by_run=True)))(replace(options, output=output))
        if output == default:
            return default
    if in_default_folder:
        with suppress(PlanError):  # a working folder that cannot be written is no reason not to answer
            _link_plan(Plan(cached), default)
    return cached


def cached_plans() -> Iterator[CachedPlan]:
    """Yield the plans in the cache, the last used first."""
    for item in sorted(usage.items(PLANS), reverse=True):
        found = CachedPlan(
            item.path.name, None, None, item.size, datetime.fromtimestamp(item.last_used, UTC), item.path
        )
        with suppress(PlanError):
            plan = Plan(item.path)
            model = plan.report.source or found.model
            found = replace(found, model=model, quant=plan.manifest.options["quant"], task=plan.manifest.task)
        yield found


def _can_answer_for(path: Path, options: CompileOptions, quant: str | None) -> bool:
    """Return whether the folder holds a fresh plan of this model that runs here, as `quant` if that is given."""
    try:
        plan = Plan(path)
        plan.choose_target()
    except PlanError:
        return False
    if quant not in (None, plan.manifest.options["quant"]):
        return False
    try:
        return not (compiler_changes(plan) or source_changes(plan, options.model, options.revision))
    except HubError:  # a hub that is out of reach is no reason not to answer
        return _names_same_source(plan, options)


def _can_create(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def _link_plan(plan: Plan, output: Path) -> None:
    """Put the same plan at `output`. On one file system, its large files take no more room."""
    report = msgspec.structs.replace(plan.report, made_by_run=True)
    with staged(output, foreign_to_plan) as folder:
        copy_plan(
            plan, folder, report, tokenizer_files=plan.tokenizer_files(), source_files=plan.manifest.source, link=True
        )


def _was_made_by_run(path: Path, options: CompileOptions) -> bool:
    """Return whether the folder holds a plan that `run` made for this model, and that `compile` has not changed."""
    try:
        plan = Plan(path)
    except PlanError:
        return False
    return plan.report.made_by_run and _names_same_source(plan, options)


def _names_same_source(plan: Plan, options: CompileOptions) -> bool:
    _, location = identify(options.model, options.revision)
    report = plan.report
    return report.source == location and report.requested_revision == options.revision and not report.lora
