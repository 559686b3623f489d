"""Give each of a server's LoRA adapters to the model that it fits."""

from collections.abc import Mapping

from precast.runtime.api.errors import HttpError
from precast.runtime.errors import ModelError, OptionError, PlanError
from precast.runtime.lora.adapter import Adapter, read_adapters
from precast.runtime.lora.config import ADAPTER_CONFIG
from precast.runtime.lora.fit import is_same_model, require_fit
from precast.runtime.plan.folder import Plan
from precast.runtime.server.gate import log


class ServedAdapters:
    """One that fits no model is an error to its own requests alone. If none fits, there is no reason to start."""

    def __init__(self, given: object, plans: Mapping[str, Plan]) -> None:
        self._adapters = read_adapters(given)
        self.bases: dict[str, str] = {}  # the model of each that fits one
        self._problems: dict[str, str] = {}
        for name, adapter in self._adapters.items():
            if name in plans:
                raise OptionError(f"A model and an adapter are both named {name}. Give --lora another.", field="lora")
            try:
                self.bases[name] = _choose_base(adapter, plans)
            except ModelError as error:
                self._problems[name] = str(error)
        if self._problems and not self.bases:
            raise ModelError("\n".join(self._problems.values()))
        for name, problem in self._problems.items():
            log.warning("%s is not served: %s", name, problem)

    def of(self, model: str) -> dict[str, Adapter]:
        """Return a model's adapters by name."""
        return {name: self._adapters[name] for name, base in self.bases.items() if base == model}

    def find_base(self, name: object) -> str | None:
        """Return the model of the adapter that has this name, if one has. Raise if it fits none."""
        if not isinstance(name, str):
            return None
        if name in self._problems:
            raise HttpError(503, f"{name} is not served: {self._problems[name]}", "model_unavailable")
        return self.bases.get(name)


def _choose_base(adapter: Adapter, plans: Mapping[str, Plan]) -> str:
    """Return the one model that an adapter fits. Between several, the base that it names decides."""
    generating = {name: plan for name, plan in plans.items() if plan.manifest.task == "generate"}
    fitting = []
    problems = []
    for name, plan in (generating or plans).items():
        try:
            require_fit(adapter, plan)
            fitting.append(name)
        except (ModelError, PlanError, OptionError) as error:
            problems.append(str(error))
    if not fitting:
        raise ModelError(" ".join(problems))
    base = adapter.base or ""
    if base in fitting:
        return base
    sources = {name: plans[name].report.source or name for name in fitting}
    named = [name for name in fitting if sources[name] == base]
    named = named or [name for name in fitting if is_same_model(base, sources[name])] or fitting
    if len(named) > 1:
        raise ModelError(
            f"The adapter {adapter.path} fits {' and '.join(named)}. Set base_model_name_or_path in its "
            f"{ADAPTER_CONFIG} to the name of the one that it is for."
        )
    return named[0]
