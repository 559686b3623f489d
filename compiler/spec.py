"""One plan to build: from what, how, and where."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from precast.compiler.options import Options
from precast.compiler.source import hub
from precast.compiler.source.text_file import read_text


@dataclass(frozen=True, kw_only=True)
class Spec:
    """From the arguments of `compile_model`, or from a table of `precast.toml`."""

    model: str
    output: Path | None = None
    revision: str | None = None
    targets: tuple[str, ...] = ()
    options: Options = field(default_factory=Options)
    calibration_text: Path | None = None
    max_size_mib: float | None = None
    for_run: bool = False  # `run` asked for it, and so may replace it later

    def __post_init__(self) -> None:
        for name, value in zip(("model", "revision"), hub.from_address(self.model, self.revision), strict=True):
            object.__setattr__(self, name, value)

    @cached_property
    def calibration_content(self) -> str | None:
        """Read once, so that the text which is hashed is the text which is used."""
        return read_text(self.calibration_text, "calibration_text") if self.calibration_text else None

    def recorded_options(self) -> dict[str, Any]:
        """As the plan's manifest will have them."""
        text = self.calibration_content
        return self.options.for_new_plan().recorded(xxhash.xxh3_128_hexdigest(text.encode()) if text else None)

    def output_for(self, name: str) -> Path:
        """Where the plan goes, for a model of that name."""
        return self.output or Path("artifacts") / f"{name}-{self.options.quant or 'int8'}"
