"""Remove a model's plans from the cache."""

from typing import Annotated

from typer import Argument, Option

from precast.cli import display


def command(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="As `precast list` shows them.")],
    quant: Annotated[str | None, Option(metavar="FORMAT", help="Remove only the plan in this format.")] = None,
) -> None:
    import shutil

    from precast.compiler.incremental.on_demand import cached_plans
    from precast.runtime import OptionError

    plans = [plan for plan in cached_plans() if quant in (None, plan.quant)]
    if missing := [model for model in models if not any(plan.is_named(model) for plan in plans)]:
        raise OptionError(
            f"The cache has no plan of {missing[0]}{f' as {quant}' if quant else ''}. See `precast list`."
        )
    for plan in plans:
        if any(map(plan.is_named, models)):
            shutil.rmtree(plan.path)
            print(f"Removed {plan.model} ({plan.quant or 'damaged'}, {display.size(plan.bytes)})")
