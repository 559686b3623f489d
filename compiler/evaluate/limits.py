"""Hold a plan to its limits on loss and on size. A build and `precast check` decide by the same rules."""

import math
from collections.abc import Iterator
from pathlib import Path

from precast.compiler.options import CompileOptions
from precast.runtime.errors import PrecastError
from precast.runtime.plan.folder import Plan


class QualityError(PrecastError):
    """A plan misses its limit on loss or on size, so it was not written."""


def weights_mib(plan: Plan) -> float:
    """Return the size of the plan's largest weights file."""
    return max(plan.manifest.files[layout.file].size for layout in plan.manifest.layouts.values()) / 2**20


def missed_limits(plan: Plan, options: CompileOptions) -> Iterator[str]:
    """Yield a description of each limit in `options` that the plan is not known to meet."""
    if options.max_kld is not None:
        if (kld := plan.report.full_kld) is None:
            yield "its KLD has not been measured on the whole built-in text"
        elif kld > options.max_kld:
            yield f"its KLD is {kld:.3g}, over max_kld {options.max_kld:g}"
    measured = plan.report.pooled_quality if plan.report.fully_measured else None
    for name, least in (("cosine", options.min_cosine), ("agreement", options.min_agreement)):
        if least is None:
            continue
        if (figure := getattr(measured, name, None)) is None:
            yield f"its {name} has not been measured on the whole built-in text"
        elif figure < least:
            yield f"its {name} is {figure:.7g}, under min_{name} {least:.7g}"
    if options.max_size_mib is not None and (size := weights_mib(plan)) > options.max_size_mib:
        yield f"its weights take {size:.4g} MiB, over max_size_mib {options.max_size_mib:g}"


def require_room(least_bytes: int, options: CompileOptions) -> None:
    """Raise `QualityError` if the smallest mix of formats, which has this size, is over the limit."""
    if options.max_size_mib is not None and least_bytes > options.max_size_mib * 2**20:
        least = math.ceil(least_bytes / 2**20 * 100) / 100
        raise QualityError(
            f"This model's weights take at least {least} MiB, over --max-size-mib {options.max_size_mib:g}, so nothing "
            "was replaced. Raise the limit, or use a smaller model."
        )


def require_limits(plan: Plan, options: CompileOptions, output: Path, *, lowered_again: bool) -> None:
    """Raise `QualityError` if a new plan, which is meant for `output`, misses a limit."""
    kld = plan.report.full_kld
    if options.max_kld is not None and kld is not None and kld > options.max_kld:
        wider = "Raise the budget, or compile from the model with wider formats"
        raise QualityError(
            f"The best KLD reached is {kld:.3g}, over --max-kld {options.max_kld:g}, so nothing was replaced. "
            f"{wider if lowered_again else options.budget_remedy()}."
        )
    if missed := next(missed_limits(plan, options), None):
        remedy = (
            "Lower the limit, or use a wider format" if "min_" in missed else "Raise the limit, or use a smaller format"
        )
        raise QualityError(f"{output} was not written: {missed}. {remedy}.")
