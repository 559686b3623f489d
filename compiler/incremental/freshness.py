"""Find what has changed since a plan was built, by content and never by timestamp. It builds nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precast.compiler.cache.toolchain import toolchain
from precast.compiler.source import hub
from precast.compiler.source.adapter import ADAPTER_FILES, BASE, blaming_base, named_base
from precast.compiler.source.find import local_source, split_tag
from precast.compiler.source.folder import ModelFolder, describe_file
from precast.compiler.spec import Spec
from precast.runtime.errors import ModelError, PlanError
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import FileInfo
from precast.runtime.text.tokenizer import TEMPLATE_FILES, parse_json
from precast.targets.catalog import resolve_targets

TEXT_KINDS = {
    "tokenizer.json": "tokenizer",
    "tokenizer_config.json": "tokenizer",
    "special_tokens_map.json": "tokenizer",
    "added_tokens.json": "tokenizer",
    **dict.fromkeys(TEMPLATE_FILES, "chat template"),
    "chat_template.json": "chat template",
    "generation_config.json": "generation defaults",
}


@dataclass(frozen=True)
class Change:
    """One reason that a plan is not what a build would now give."""

    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


def file_kind(name: str) -> str:
    """What part of a model a source file is."""
    if name in ADAPTER_FILES or name.startswith(BASE):
        return "adapter" if name in ADAPTER_FILES else "base model"
    return TEXT_KINDS.get(name) or ("config" if name == "config.json" else "weights")


def check_spec(spec: Spec, path: Path) -> list[Change]:
    """Everything: the plan's own files, the compiler, the source, the options and the limits."""
    try:
        plan = open_whole(path)
    except PlanError as error:
        return [Change("plan", str(error))]
    return spec_changes(plan, spec)


def check_plan(path: Path, model: str | None, revision: str | None) -> list[Change]:
    """With no options to hold it to. The model is by default the one that the plan's report names."""
    try:
        plan = open_whole(path)
    except PlanError as error:
        return [Change("plan", str(error))]
    if model is None:
        model, revision = plan.report.get("source"), revision or plan.report.get("requested_revision")
    if not model:
        raise ModelError(f"{path} does not say where its source is. Name it with --model.")
    return [*compiler_changes(plan), *source_changes(plan, model, revision)]


def open_whole(path: Path) -> Plan:
    """A plan all of whose files match its manifest."""
    plan = Plan(path)
    for name in plan.manifest.files:
        plan.map(name)
    return plan


def spec_changes(plan: Plan, spec: Spec) -> list[Change]:
    """For a plan that is whole."""
    changes = [*compiler_changes(plan), *source_changes(plan, spec.model, spec.revision)]
    changes += _differences("options", plan.manifest.options, spec.recorded_options())
    built, wanted = [target.name for target in plan.manifest.targets], resolve_targets(spec.targets)
    if built != wanted:
        changes.append(Change("targets", f"it has {', '.join(built)}, and should have {', '.join(wanted)}"))
    return changes + list(missed_limits(plan, spec))


def source_changes(plan: Plan, model: str, revision: str | None) -> list[Change]:
    """Raises if the source cannot be reached, since that is no proof that it is unchanged."""
    model, revision = hub.from_address(model, revision)
    own = {name: info for name, info in plan.manifest.source.items() if not name.startswith(BASE)}
    of_base = {name.removeprefix(BASE): info for name, info in plan.manifest.source.items() if name not in own}
    source = local_source(model, revision)
    changes = _file_changes(plan, source.folder, own) if source else _hub_changes(plan.report, model, revision)
    if not of_base or changes:
        return changes
    built = plan.report.get("base") or {}
    name, pinned = named_base(source.folder) if source else (str(built.get("source")), built.get("requested_revision"))
    with blaming_base(model, name):
        base = local_source(name, pinned)
        found = _file_changes(None, base.folder, of_base) if base else _hub_changes(built, name, pinned)
    return [Change("base model", change.detail) for change in found]


def _hub_changes(built: dict[str, Any], model: str, revision: str | None) -> list[Change]:
    (repository, tag), built_from = split_tag(model), str(built.get("source"))
    was, now = built.get("revision"), hub.current_commit(repository, revision)
    if was == now and tag != split_tag(built_from)[1]:
        return [Change("weights", f"it was built from {built_from}, not {model}")]
    return [] if was == now else [Change("hub revision", f"{model} is at {now}, and was built from {was or 'files'}")]


def _file_changes(plan: Plan | None, folder: ModelFolder, recorded: dict[str, FileInfo]) -> list[Change]:
    """`plan` is given if it holds this folder's tokenizer, which tells a new template from a new tokenizer."""
    present = folder.describe() | {
        name: describe_file(folder.file(name)) for name in recorded.keys() - folder.used if folder.has(name)
    }
    changes = []
    for name in sorted(recorded.keys() | present.keys()):
        if (what := file_change(recorded.get(name), present.get(name))) is not None:
            only_template = (
                plan
                and name == "tokenizer_config.json"
                and what == "changed"
                and _only_template(plan, folder.file(name))
            )
            changes.append(Change("chat template" if only_template else file_kind(name), f"{name} {what}"))
    return changes


def file_change(old: FileInfo | None, new: FileInfo | None) -> str | None:
    """In words, or None if there is none."""
    return None if old == new else "was added" if old is None else "was removed" if new is None else "changed"


def missed_limits(plan: Plan, spec: Spec) -> Iterator[Change]:
    """A budget is held against the full measure only, and not the quick one."""
    if (budget := spec.options.max_kld) is not None:
        if not plan.report.get("fully_measured") or not (quality := plan.report.get("quality")):
            yield Change("limit", "its KLD has not been measured on the whole built-in text")
        elif quality["kld"] > budget:
            yield Change("limit", f"its KLD is {quality['kld']:.3g}, over max_kld {budget:g}")
    size = max(plan.manifest.files[layout.file].size for layout in plan.manifest.layouts.values()) / 2**20
    if spec.max_size_mib is not None and size > spec.max_size_mib:
        yield Change("limit", f"its weights take {size:.4g} MiB, over max_size_mib {spec.max_size_mib:g}")


def compiler_changes(plan: Plan) -> list[Change]:
    """How this compiler differs from the one that built the plan."""
    return _differences(
        "compiler", plan.manifest.toolchain, toolchain([target.name for target in plan.manifest.targets])
    )


def _differences(kind: str, old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    changed = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return [
        Change(kind, f"{name} was {old.get(name) or 'unset'}, and is now {new.get(name) or 'unset'}")
        for name in changed
    ]


def _only_template(plan: Plan, config: Path) -> bool:
    old, new = (
        parse_json(config.name, content) for content in (plan.tokenizer_files()[config.name], config.read_bytes())
    )
    return old.pop("chat_template", None) != new.pop("chat_template", None) and old == new
