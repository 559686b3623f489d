"""Turn `reasoning_effort` into what a template understands, or else into a budget of tokens."""

from typing import Any

from precast.runtime.errors import OptionError

EFFORTS: dict[str, tuple[str, int | None]] = {
    "none": ("low", 0),
    "minimal": ("low", 256),
    "low": ("low", 1024),
    "medium": ("medium", 4096),
    "high": ("high", None),
    "xhigh": ("high", None),
    "max": ("high", None),
}
"""The nearest of the three levels that templates know, and the budget for a model whose template has no levels."""


def apply_effort(effort: str | None, budget: int | None, template: str) -> tuple[dict[str, Any], int | None]:
    """Return the template's variables and the thinking budget, for a template with this source."""
    if effort is None:
        return ({} if budget is None else _switches(budget > 0)), budget
    if effort not in EFFORTS:
        raise OptionError(f"reasoning_effort must be one of {', '.join(EFFORTS)}.", field="reasoning_effort")
    level, default_budget = EFFORTS[effort]
    variables = _switches(effort != "none")
    if "reasoning_effort" in template:
        variables["reasoning_effort"] = level
        default_budget = 0 if effort == "none" else None
    return variables, default_budget if budget is None else budget


def _switches(on: bool) -> dict[str, Any]:
    return {"enable_thinking": on, "thinking": on}
