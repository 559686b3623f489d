"""What a build was asked for."""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from precast.runtime.errors import OptionError
from precast.runtime.params import check_number

KV_DTYPES = {"fp16": "float16", "int8": "int8"}  # by option
QUANTS = ("none", "int8", "int4", "fp8", "auto")


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `compile_model`. None leaves the choice to the default, or to the plan that is lowered again."""

    quant: str | None = None
    max_context: int | None = None
    kv_dtype: str | None = None
    calibrate: bool = False
    max_kld: float | None = None
    evaluate: bool = True

    def __post_init__(self) -> None:
        for name, noun, choices in (("kv_dtype", "KV type", tuple(KV_DTYPES)), ("quant", "quantization", QUANTS)):
            if (value := getattr(self, name)) not in (None, *choices):
                raise OptionError(f"There is no {noun} '{value}'. Choose from {', '.join(choices)}.", field=name)
        if self.max_context is not None:
            check_number("max_context", self.max_context, Integral, 2)
        budget: Any = self.max_kld
        if budget is not None and (
            isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) < math.inf
        ):
            raise OptionError(f"--max-kld is {budget!r}. Give a number above 0, such as 0.05.", field="max_kld")
        if budget is not None and not self.evaluate:
            raise OptionError("--max-kld needs the measure that --no-eval skips. Leave one out.", field="max_kld")
        if self.calibrate and self.quant == "none":
            raise OptionError("--quant none leaves nothing to calibrate. Choose a format.", field="calibrate")

    def changes(self) -> dict[str, Any]:
        """Those that a plan can be lowered again with."""
        return {"quant": self.quant, "max_context": self.max_context, "kv_dtype": self.kv_dtype}

    def for_new_plan(self) -> "Options":
        """With the defaults filled in."""
        if self.quant == "auto" and self.max_kld is None:
            raise OptionError("--quant auto needs a budget. Add --max-kld, such as 0.035.", field="max_kld")
        return replace(self, quant=self.quant or "int8", kv_dtype=self.kv_dtype or "fp16")

    def recorded(self, text_digest: str | None) -> dict[str, Any]:
        """Those that shape a new plan, for `plan.json`. A budget does so only where it chooses the formats."""
        calibration = {"calibrate": True, "calibration_text": text_digest} if self.calibrate else {}
        return self.changes() | calibration | ({"max_kld": float(self.max_kld or 0)} if self.quant == "auto" else {})

    def remedy(self) -> str:
        """For a plan that misses its budget."""
        ways = ["Raise the budget"]
        ways += ["use --kv-dtype fp16"] if self.kv_dtype == "int8" else []
        ways += ["add --calibrate"] if self.quant in ("int4", "fp8") and not self.calibrate else []
        ways += ["use --quant auto"] if self.quant not in ("auto", "none") else []
        return ", or ".join(ways)
