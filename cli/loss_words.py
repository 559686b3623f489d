"""Say what a plan's KL divergence means for its replies, and what would lower it."""

import math
from typing import Any

SLIGHT = 0.03  # no remedy is offered below this
LEVELS = (
    (0.006, "You are unlikely to notice.", "as good as an 8-bit file"),
    (SLIGHT, "Wording will differ, but replies should be as good.", "better than a 4-bit file"),
    (0.15, "Wording will differ, and a fact or some code may slip.", "as good as a 4-bit file"),
    (0.5, "Expect replies that are visibly worse.", "worse than a 4-bit file"),
    (math.inf, "Expect replies that are often wrong or garbled.", "far worse than a 4-bit file"),
)
"""The KLD that each level ends at, what a user notices, and how it compares with `USUAL`."""
USUAL = "the usual ones have about 0.003 at 8 bits, and 0.03 to 0.15 at 4"  # llama.cpp's, of SmolLM2
WIDER = {"int3": "int4", "int4": "int5", "int5": "int6", "int6": "int8", "fp8": "int8", "int8": "none"}


def explain_loss(quality: dict[str, Any]) -> list[str]:
    """Return a line on what a user will notice, and one on how the figure compares with others."""
    from precast.runtime.plan.report import COMPARABLE_TEXT

    _, effect, comparison = next(level for level in LEVELS if quality["kld"] < level[0])
    differing = 1 - quality["top_token_agreement"]
    if not differing:
        often = "always the model's here"
    elif differing <= 0.5:
        often = f"not the model's 1 time in {1 / differing:,.0f}"
    else:
        often = "seldom the model's"
    if quality["text"] != COMPARABLE_TEXT:
        comparison = f"not comparable with the manual's figures, which are on {COMPARABLE_TEXT}"
    elif quality["reference_is_quantized"]:
        comparison = "on top of what the model's own quantization lost"
    else:
        comparison += f": {USUAL}"
    return [f"The likeliest next token is {often}. {effect}", f"That is {comparison}."]


def suggest(quality: dict[str, Any], options: dict[str, Any]) -> list[str]:
    """Return a line on how to lose less, unless the loss is slight or within a budget that chose it."""
    if quality["kld"] < SLIGHT or options.get("max_kld"):
        return []
    quant = options["quant"]
    ways = []
    if options["kv_dtype"] in ("int8", "int4"):
        ways.append("leave out --kv-dtype")
    if quant != "none" and not quality["reference_is_quantized"]:
        ways += [] if options.get("calibrate") else ["add --calibrate (same size, slower build)"]
        ways.append(f"use --quant {WIDER[quant]}" if quant in WIDER else "raise --max-size-mib")
    return [f"To lose less, {', or '.join(ways)}."] if ways else []
