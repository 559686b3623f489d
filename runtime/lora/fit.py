"""Check that an adapter is for a plan's model, and match its modules to the plan's."""

import re
from pathlib import Path

from precast.runtime.errors import ModelError
from precast.runtime.lora.adapter import Adapter, Factors
from precast.runtime.lora.config import ADAPTER_CONFIG
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.modules import read_matmuls

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:.+)?")
REPACKAGED = re.compile(r"([-_.](unsloth|bnb|[48]bit|gguf|awq|gptq|int[48]|fp8|fp16|bf16|dynamic|w\da\d+|onnx|hf))+$")
"""What is added to a model's name for the same model in another form."""
WRAPPERS = re.compile(r"^(model\.language_model|language_model\.model|model|transformer|language_model)\.")
"""What comes before a module's name depends on the class that the model was loaded as."""


def module_key(name: str) -> str:
    """Return the part of a module's name on which an adapter and a plan agree."""
    return WRAPPERS.sub("", name)


def factors_by_key(adapter: Adapter) -> dict[str, Factors]:
    """Return an adapter's factors by `module_key`."""
    return {module_key(name): factors for name, factors in adapter.factors.items()}


def require_fit(adapter: Adapter, plan: Plan) -> None:
    """Raise unless the plan can apply every one of the adapter's factors, and may be the model that they are for."""
    shapes = {
        module_key(rows.name): (rows.outputs, matmul.inputs)
        for matmul in read_matmuls(plan)
        for rows in matmul.modules
        if rows
    }
    cause = f"The adapter {adapter.path} does not fit {plan.name}"
    remedy = f"Use it with the model that it was trained on{f', {adapter.base}' if adapter.base else ''}."
    for name, factors in adapter.factors.items():
        own = (factors.b.shape[1], factors.a.shape[1])
        if (shape := shapes.get(module_key(name), own)) != own:
            raise ModelError(f"{cause}: it is for a {name} of {list(own)}, and the model's is {list(shape)}. {remedy}")
    if missing := [name for name in adapter.factors if module_key(name) not in shapes]:
        raise ModelError(
            f"{cause}: it has factors for {missing[0]}, and the plan has no such matrix that takes them. {remedy} "
            "Experts and act-order GPTQ take none at run time: for those, merge the adapter into the unquantized model "
            "with `precast compile MODEL --lora PATH`."
        )
    require_same_base(adapter.path, adapter.base, plan.report.source)


def require_same_base(adapter: Path, base: object, model: str | None) -> None:
    """Raise if two hub names are those of different models. A folder's name proves nothing."""
    if not (isinstance(base, str) and model and HUB_NAME.fullmatch(base) and HUB_NAME.fullmatch(model)):
        return
    if not (Path(base).exists() or is_same_model(base, model)):
        raise ModelError(
            f"The adapter {adapter} was trained on {base}, not on {model}. Use it with that model or, to use it with "
            f"this one all the same, set base_model_name_or_path in its {ADAPTER_CONFIG} to {model}."
        )


def is_same_model(first: str, second: str) -> bool:
    """Return whether two names or paths differ only in who published the model, and in what form."""
    short, long = sorted(
        (REPACKAGED.sub("", Path(name.partition(":")[0]).name.lower()) for name in (first, second)), key=len
    )
    return short == long or long.endswith((f"-{short}", f"_{short}"))
