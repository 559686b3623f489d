"""The options of a build. The command line, `compile_model` and `precast.toml` all fill in this one struct."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash

from precast.compiler.source import hub
from precast.compiler.source.text_file import read_text
from precast.runtime.errors import OptionError
from precast.runtime.params import check_number
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.tasks import Task, describe_task
from precast.targets.catalog import NEEDS, resolve_targets

QUANTS = ("none", "int8", "int6", "int5", "int4", "int3", "fp8", "auto")
KV_DTYPES = {"k16v8": "k16v8", "fp16": "float16", "int8": "int8", "int4": "int4"}  # each option's `Cache.dtype`
DEFAULT_KV_DTYPES = ("k16v8", "fp16")  # both lose next to nothing
DEFAULT_QUANT = "int8"
BUDGETS: dict[Task, str] = {
    "generate": "max_kld",
    "embed": "min_cosine",
    "rerank": "min_agreement",
    "classify": "min_agreement",
}
"""The option that limits the loss of a plan of each task."""


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """One plan to build: from what, how, and where. `compile_model` and docs/ci.md describe the fields.

    None leaves a choice open until `for_model` fills it with the default, or `for_plan` with a plan's own.
    """

    model: Annotated[str, msgspec.Meta(min_length=1)]
    revision: str | None = None
    lora: Path | None = None
    output: Path | None = None
    quant: str | None = None
    targets: tuple[str, ...] = ()
    max_context: int | None = None
    kv_dtype: str | None = None
    calibrate: bool = False
    calibration_text: Path | None = None
    evaluate: bool = True
    max_kld: float | None = None
    min_cosine: float | None = None
    min_agreement: float | None = None
    max_size_mib: Annotated[float, msgspec.Meta(gt=0)] | None = None
    dump_ir: Path | None = None

    def __post_init__(self) -> None:
        _check_choice(self.quant, QUANTS, "quantization", "quant")
        _check_choice(self.kv_dtype, tuple(KV_DTYPES), "KV type", "kv_dtype")
        resolve_targets(self.targets)
        if self.max_context is not None:
            check_number("max_context", self.max_context, Integral, 2)
        if self.max_kld is not None and not _is_positive(self.max_kld):
            raise OptionError(f"--max-kld is {self.max_kld!r}. Give a number above 0, such as 0.05.", field="max_kld")
        if self.max_size_mib is not None and not _is_positive(self.max_size_mib):
            raise OptionError(
                f"--max-size-mib is {self.max_size_mib!r}. Give a number above 0, such as 1000.", field="max_size_mib"
            )
        for name, value in self.budgets.items():
            if name != "max_kld" and not (_is_positive(value) and value <= 1):
                raise OptionError(f"{_flag(name)} is {value!r}. Give a number up to 1, such as 0.99.", field=name)
            if not self.evaluate:
                raise OptionError(f"{_flag(name)} needs the measure that --no-eval skips. Leave one out.", field=name)
        if self.calibrates and self.quant == "none":
            raise OptionError("--quant none leaves nothing to calibrate. Choose a format.", field="calibrate")

    @property
    def budgets(self) -> dict[str, float]:
        """The limits on loss that are set, by name."""
        return {name: value for name in BUDGETS.values() if (value := getattr(self, name)) is not None}

    def unmeasured(self) -> "CompileOptions":
        """Return these options for a build that measures nothing."""
        return replace(self, evaluate=False, max_kld=None, min_cosine=None, min_agreement=None)

    def check_task(self, task: Task) -> None:
        """Refuse the options that mean nothing for a model of this task."""
        if task != "generate" and self.quant == "auto":
            raise OptionError(
                f"This is {describe_task(task)}, and --quant auto is for models that generate text. "
                f"Choose a format, and hold it to {_flag(BUDGETS[task])}.",
                field="quant",
            )
        if name := next((name for name in self.budgets if name != BUDGETS[task]), None):
            raise OptionError(
                f"This is {describe_task(task)}, whose loss {_flag(name)} cannot limit. Use {_flag(BUDGETS[task])}.",
                field=name,
            )

    @property
    def calibrates(self) -> bool:
        """Whether calibration was asked for, either outright or by giving a text."""
        return self.calibrate or self.calibration_text is not None

    @cached_property
    def calibration_content(self) -> str | None:
        """The content of `calibration_text`. It is read once, so the text that is hashed is the text that is used."""
        return read_text(self.calibration_text, "calibration_text") if self.calibration_text else None

    def for_model(self) -> "CompileOptions":
        """Return these options with the defaults of a new plan, and a page's address turned into a hub name."""
        if self.quant == "auto" and self.max_kld is None and self.max_size_mib is None:
            raise OptionError(
                "--quant auto needs a budget. Add --max-size-mib, or --max-kld such as 0.035.", field="max_kld"
            )
        model, revision = hub.from_address(self.model, self.revision)
        return replace(
            self,
            model=model,
            revision=revision,
            quant=self.quant or DEFAULT_QUANT,
            kv_dtype=self._kv_dtype_for(self.targets, "fp16" if self.quant == "none" else None),
        )

    def for_plan(self, plan: Plan) -> "CompileOptions":
        """Return the options for lowering a plan again: its own, except where these differ, and any further targets."""
        built = plan.manifest.options
        if self.revision:
            raise OptionError(
                f"--revision is for hub models, and {plan.path} is a plan. Leave it out.", field="revision"
            )
        if self.lora:
            raise OptionError(
                f"--lora merges into a checkpoint, and {plan.path} is a plan. Compile from the model, or give --lora "
                "to `precast serve` or `precast run`.",
                field="lora",
            )
        if self.calibrates:
            raise OptionError(
                f"{plan.path} is already quantized. To calibrate, compile from the model.", field="calibrate"
            )
        if self.quant not in (None, built["quant"]):
            raise OptionError(
                f"{plan.path} holds only its {built['quant']} weights. To change --quant, compile from the model.",
                field="quant",
            )
        targets = (*(target.name for target in plan.manifest.targets), *self.targets)
        return replace(
            self,
            targets=targets,
            max_context=self.max_context or built["max_context"],
            kv_dtype=self._kv_dtype_for(targets, built["kv_dtype"]),
            evaluate=bool(self.budgets),  # only a budget brings in the plan's source, which may be gone
        )

    def _kv_dtype_for(self, targets: tuple[str, ...], usual: str | None) -> str:
        """Return the KV type that was asked for, or else the `usual` one if the targets can run it."""
        gpus = [name for name in resolve_targets(targets) if NEEDS[name].gpu]
        if gpus and self.kv_dtype == "k16v8":
            raise OptionError(
                f"--kv-dtype k16v8 is for CPUs, and {gpus[0]} is a GPU. Use fp16, or leave it out.", field="kv_dtype"
            )
        return self.kv_dtype or (None if gpus and usual == "k16v8" else usual) or _default_kv_dtype(targets)

    def recorded(self, lowered_from: Plan | None = None) -> dict[str, Any]:
        """Return the options that shape a plan, for `plan.json`. A budget does so only where it chooses the formats."""
        lowering = {"max_context": self.max_context and int(self.max_context), "kv_dtype": self.kv_dtype}
        if lowered_from:
            return lowered_from.manifest.options | lowering
        recorded: dict[str, Any] = {"quant": self.quant, **lowering}
        if self.calibrates:
            text = self.calibration_content
            recorded["calibrate"] = True
            recorded["calibration_text"] = xxhash.xxh3_128_hexdigest(text.encode()) if text else None
        if self.quant == "auto":
            limits = {"max_kld": self.max_kld, "max_size_mib": self.max_size_mib}
            recorded |= {name: float(limit) for name, limit in limits.items() if limit is not None}
        return recorded

    def budget_remedy(self) -> str:
        """Return what to try when a plan built with these options misses `max_kld`."""
        ways = ["Raise the budget"]
        if self.kv_dtype not in DEFAULT_KV_DTYPES:
            ways.append("use --kv-dtype fp16")
        if by_size := self.quant == "auto" and self.max_size_mib is not None:
            ways.append("raise --max-size-mib")
        if (by_size or self.quant not in ("int8", "auto", "none")) and not self.calibrates:
            ways.append("add --calibrate")
        if self.quant not in ("auto", "none"):
            ways.append("use --quant auto")
        return ", or ".join(ways)


def _default_kv_dtype(targets: tuple[str, ...]) -> str:
    """Return k16v8 if every target is an x86 CPU: only there are its products known to be the faster."""
    needs = [NEEDS[name] for name in resolve_targets(targets)]
    return "k16v8" if all(x.architecture == "x86_64" and not x.gpu for x in needs) else "fp16"


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _check_choice(value: str | None, choices: tuple[str, ...], noun: str, field: str) -> None:
    if value is not None and value not in choices:
        raise OptionError(f"There is no {noun} '{value}'. Choose from {', '.join(choices)}.", field=field)


def _is_positive(number: object) -> bool:
    return isinstance(number, Real) and not isinstance(number, bool) and 0 < float(number) < math.inf
