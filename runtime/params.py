"""What a caller can ask of one generation."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from precast.runtime.errors import OptionError

MAX_LOGPROBS = 20
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

_FORMATS: dict[str, tuple[Any, str]] = {
    "json_schema": (Mapping, "a JSON object"),
    "regex": (str, "a string"),
    "choices": (list | tuple, "a list of one or more strings"),
}
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -math.inf, math.inf),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop.

    `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty`, when None, come from the model's
    `generation_config.json`, and otherwise leave the model's distribution as it is.
    """

    max_tokens: int | None = None  # None runs until the context is full
    min_tokens: int = 0  # before which no end token is chosen and no stop string counts
    temperature: float | None = None  # 0 always takes the likeliest token
    top_k: int | None = None  # 0 keeps all
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # on tokens in the prompt or the reply
    presence_penalty: float = 0.0  # these two count the reply alone
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token
    json_schema: Mapping[str, Any] | None = None  # at most one of these three, which the reply is held to
    regex: str | None = None
    choices: Sequence[str] | None = None
    lora: str | None = None  # the name of one of the engine's adapters

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_number(name, value, kind, low, high)
        if not isinstance(self.logit_bias, Mapping | None):
            raise OptionError("logit_bias must map token ids to numbers.", field="logit_bias")
        for token, bias in (self.logit_bias or {}).items():
            if type(token) is int and type(bias) is float and token >= 0 and -100 <= bias <= 100:
                continue  # the usual case, quickly: a bias may cover the whole vocabulary
            check_number("logit_bias", token, Integral, 0, math.inf)
            check_number("logit_bias", bias, Real, -100, 100)
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise OptionError("stop must be a string or a list of strings, none of them empty.", field="stop")
        object.__setattr__(self, "stop", tuple(stop))
        if not isinstance(self.stop_token_ids, list | tuple | None):
            raise OptionError("stop_token_ids must be a list of token ids.", field="stop_token_ids")
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        object.__setattr__(self, "min_tokens", self.min_tokens or 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise OptionError("min_tokens is more than max_tokens. Lower it.", field="min_tokens")
        if not isinstance(self.ignore_eos, bool):
            raise OptionError(f"ignore_eos must be true or false, not {self.ignore_eos!r}.", field="ignore_eos")
        if not isinstance(self.lora, str | None):
            raise OptionError(
                f"lora must be the name of one of the engine's adapters, not {self.lora!r}.", field="lora"
            )
        self._check_format()

    def _check_format(self) -> None:
        given = [name for name in _FORMATS if getattr(self, name) is not None]
        if len(given) > 1:
            raise OptionError(f"{' and '.join(given)} cannot be combined. Give one of them.", field=given[1])
        for name in given:
            (kind, description), value = _FORMATS[name], getattr(self, name)
            if not isinstance(value, kind) or (name == "choices" and {type(choice) for choice in value} != {str}):
                raise OptionError(f"{name} must be {description}.", field=name)


def check_number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> None:
    """Raise unless `value` is a number of that kind from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "a whole number" if kind is Integral else "a number"
        bounds = f" from {low} to {high}" if high < math.inf else f" of {low} or more" if low > -math.inf else ""
        raise OptionError(f"{name} must be {noun}{bounds}, not {value!r}.", field=name)


def has_format(params: SamplingParams) -> bool:
    """Return whether the reply is held to a schema, a pattern or a list of choices."""
    return any(getattr(params, name) is not None for name in _FORMATS)


def with_defaults(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    """Fill what the caller left open with the model's own defaults."""
    return dataclasses.replace(
        params, **{key: value for key, value in defaults.items() if getattr(params, key) is None}
    )
