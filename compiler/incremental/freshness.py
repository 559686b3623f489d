"""Find what has changed since a plan was built, by content and never by timestamp. It builds nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precast.compiler.cache.toolchain import toolchain
from precast.compiler.evaluate.limits import missed_limits
from precast.compiler.options import CompileOptions
from precast.compiler.source import hub
from precast.compiler.source.adapter import BASE, LORA, blaming_base, named_base
from precast.compiler.source.find import find_adapter, local_source, split_tag
from precast.compiler.source.folder import ModelFolder, describe_file
from precast.compiler.source.kinds import file_kind
from precast.runtime.errors import ModelError, PlanError
from precast.runtime.plan.folder import Plan, open_verified
from precast.runtime.plan.manifest import FileInfo
from precast.runtime.plan.report import Origin
from precast.runtime.text.tokenizer import parse_json
from precast.targets.catalog import resolve_targets


@dataclass(frozen=True)
class Change:
    """One reason that a plan is not what a build would now give."""

    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


def check_declared_plan(path: Path, options: CompileOptions) -> list[Change]:
    """Check a plan of `precast.toml`: its own files, the compiler, the source, the options and the limits."""
    try:
        plan = open_verified(path)
    except PlanError as error:
        return [Change("plan", str(error))]
    return all_changes(plan, options)


def check_plan(path: Path, model: str | None, revision: str | None) -> list[Change]:
    """Check a plan's own files, the compiler and `model`, which is by default the source that its report names."""
    try:
        plan = open_verified(path)
    except PlanError as error:
        return [Change("plan", str(error))]
    if model is None:
        model = plan.report.source
        revision = revision or plan.report.requested_revision
    if not model:
        raise ModelError(f"{path} does not say where its source is. Name it with --model.")
    lora = Path(plan.report.lora) if plan.report.lora else None
    return [*compiler_changes(plan), *source_changes(plan, model, revision, lora)]


def all_changes(plan: Plan, options: CompileOptions) -> list[Change]:
    """Return every way in which an undamaged plan differs from the one that `options` would build."""
    changes = [*compiler_changes(plan), *source_changes(plan, options.model, options.revision, options.lora)]
    changes += _differences("options", plan.manifest.options, options.recorded())
    built = [target.name for target in plan.manifest.targets]
    if built != (wanted := resolve_targets(options.targets)):
        changes.append(Change("targets", f"it has {', '.join(built)}, and should have {', '.join(wanted)}"))
    return changes + [Change("limit", missed) for missed in missed_limits(plan, options)]


def compiler_changes(plan: Plan) -> list[Change]:
    """Return how this compiler differs from the one that built the plan."""
    targets = [target.name for target in plan.manifest.targets]
    return _differences("compiler", plan.manifest.toolchain, toolchain(targets))


def source_changes(plan: Plan, model: str, revision: str | None, lora: Path | None = None) -> list[Change]:
    """Return how a model differs from the plan's source. Raise if it cannot be reached, since that proves nothing."""
    model, revision = hub.from_address(model, revision)
    own = {name: info for name, info in plan.manifest.source.items() if not name.startswith((BASE, LORA))}
    of_base = _marked_files(plan, BASE)
    source = local_source(model, revision)
    changes = _file_changes(source.folder, own, plan) if source else _hub_changes(plan.report, model, revision)
    changes += _adapter_changes(_marked_files(plan, LORA), lora)
    if not of_base or changes:
        return changes
    origin = plan.report.base or Origin()
    name, pinned = named_base(source.folder) if source else (str(origin.source), origin.requested_revision)
    with blaming_base(model, name):
        base = local_source(name, pinned)
        changes = _file_changes(base.folder, of_base, None) if base else _hub_changes(origin, name, pinned)
    return [Change("base model", change.detail) for change in changes]


def _marked_files(plan: Plan, mark: str) -> dict[str, FileInfo]:
    return {name.removeprefix(mark): info for name, info in plan.manifest.source.items() if name.startswith(mark)}


def _adapter_changes(recorded: dict[str, FileInfo], lora: Path | None) -> list[Change]:
    if lora is None:
        return [Change("adapter", "it has one merged in, and should have none")] if recorded else []
    return [Change("adapter", change.detail) for change in _file_changes(find_adapter(lora), recorded, None)]


def _hub_changes(origin: Origin, model: str, revision: str | None) -> list[Change]:
    repository, tag = split_tag(model)
    commit = hub.current_commit(repository, revision)
    if commit != origin.revision:
        return [Change("hub revision", f"{model} is at {commit}, and was built from {origin.revision or 'files'}")]
    if tag != split_tag(str(origin.source))[1]:
        return [Change("weights", f"it was built from {origin.source}, not {model}")]
    return []


def _file_changes(folder: ModelFolder, recorded: dict[str, FileInfo], plan: Plan | None) -> list[Change]:
    """Compare a folder with its recorded files. `plan`, if given, tells a new chat template from a new tokenizer."""
    present = folder.describe()
    present |= {name: describe_file(folder.file(name)) for name in recorded.keys() - folder.used if folder.has(name)}
    changes = []
    for name in sorted(recorded.keys() | present.keys()):
        if name not in recorded:
            changes.append(Change(file_kind(name), f"{name} was added"))
        elif name not in present:
            changes.append(Change(file_kind(name), f"{name} was removed"))
        elif recorded[name] != present[name]:
            only_template = plan and name == "tokenizer_config.json" and _only_template_differs(plan, folder.file(name))
            changes.append(Change("chat template" if only_template else file_kind(name), f"{name} changed"))
    return changes


def _only_template_differs(plan: Plan, config: Path) -> bool:
    old = parse_json(config.name, plan.tokenizer_files()[config.name])
    new = parse_json(config.name, config.read_bytes())
    return old.pop("chat_template", None) != new.pop("chat_template", None) and old == new


def _differences(kind: str, old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    return [
        Change(kind, f"{name} was {old.get(name) or 'unset'}, and is now {new.get(name) or 'unset'}")
        for name in old | new
        if old.get(name) != new.get(name)
    ]
