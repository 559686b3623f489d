"""Rotary position embeddings: from a config's settings to frequencies, and to the context that they serve."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.graph.context import MAX_POSITIONS, ContextLimits

Frequencies = NDArray[np.float64]
_Scaled = tuple[Frequencies, float]  # and the attention factor
ORIGINAL = "original_max_position_embeddings"
SETTINGS = (ORIGINAL, "factor", "attention_factor", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow")
SETTINGS_OF_OTHER_ENGINES = ("attn_factor", "extrapolation_factor", "finetuned")
"""transformers ignores these, and any of `SETTINGS` that the rope's type does not use."""


@dataclass(frozen=True)
class Rope:
    """The angle that each pair of features turns by for each position, and a factor on its cosine and sine."""

    frequencies: tuple[float, ...]
    context: ContextLimits
    attention_factor: float = 1.0
    long: "Rope | None" = None  # longrope's other factors, for a plan that is asked to go past `context`


@dataclass(frozen=True)
class QueryScaling:
    """A factor of `1 + beta * log(1 + position // period)` on each query, which keeps far attention sharp."""

    beta: float
    period: int


@dataclass(frozen=True)
class _Unscaled:
    frequencies: Frequencies
    theta: float
    context: int


def read_rope(config: Config, dim: int, context: int) -> Rope:
    """Read the RoPE of a model that has only one, over `dim` features of each head."""
    return rope_from(rope_settings(config), dim, context)


def rope_settings(config: Config) -> Config:
    """Return RoPE's settings, from transformers 4's `rope_theta` and `rope_scaling`, or 5's `rope_parameters`."""
    modern = config.get("rope_parameters", {})
    legacy = config.get("rope_scaling", {})
    fields = {name: value for name, value in (legacy or modern).items() if value is not None}
    fields.setdefault("rope_theta", config.get("rope_theta", 10000.0))
    if modern.get("rope_theta") not in (None, fields["rope_theta"]):
        advice = "transformers would drop rope_parameters and its rope_theta for it, so move these settings in there"
        raise config.unsupported("rope_scaling", advice)
    if original := config.optional(ORIGINAL, int):
        fields[ORIGINAL] = original
    return Config(fields, "config.json's " + ("rope_scaling" if legacy else "rope_parameters"))


def rope_from(settings: Config, dim: int, context: int, aliases: Mapping[str, str] | None = None) -> Rope:
    """Compute the RoPE that settings describe. `aliases` are a family's own names for RoPE types."""
    theta = settings.require("rope_theta", float)
    old_spelling = settings.optional("type", str)
    named = settings.optional("rope_type", str) or old_spelling or "default"
    if (kind := (aliases or {}).get(named, named)) not in _SCALINGS:
        field = "type" if named == old_spelling else "rope_type"
        raise settings.unsupported(field, f"the rope types implemented are {', '.join(_SCALINGS)}")
    if theta <= 1:
        raise settings.unsupported("rope_theta", "it should be above 1")
    limits = context_limits(settings, context)
    unscaled = _Unscaled(_base_frequencies(theta, dim), theta, context)
    frequencies, attention_factor = _SCALINGS[kind](settings, unscaled)
    settings.ignore(*SETTINGS, *SETTINGS_OF_OTHER_ENGINES)
    if unread := settings.unread():
        raise settings.unsupported(unread[0])
    if kind != "longrope":
        return Rope(tuple(frequencies.tolist()), limits, attention_factor)
    long = Rope(
        tuple(_divided(settings, unscaled, "long_factor").tolist()), ContextLimits(context, context), attention_factor
    )
    return Rope(tuple(frequencies.tolist()), limits, attention_factor, long if limits.longest < context else None)


def partial_rope(
    config: Config, settings: Config, head_dim: int, context: int, aliases: Mapping[str, str] | None = None
) -> Rope:
    """Compute a RoPE that rotates only the share of each head that `partial_rotary_factor` gives."""
    share = settings.get("partial_rotary_factor", config.get("partial_rotary_factor", 1.0))
    if (rotary_dim := int(head_dim * share)) not in range(2, head_dim + 1, 2):
        raise config.unsupported("partial_rotary_factor", f"it should leave an even number of the {head_dim} features")
    return rope_from(settings, rotary_dim, context, aliases)


def context_limits(settings: Config, stated: int) -> ContextLimits:
    """Return how far a model with `max_position_embeddings` of `stated` goes on this rope, with unchanging angles."""
    kind = settings.optional("rope_type", str) or settings.optional("type", str)
    if _has_short_factors(settings, stated):
        original = min(settings.get(ORIGINAL, stated), stated)
        return ContextLimits(original, original, "longrope")
    original = settings.get(ORIGINAL, stated)
    # Llama 3's own configs state the length that they were trained to, which is less than their factor reaches.
    if kind in ("linear", "yarn") or (kind == "llama3" and original >= stated):
        stretched = original * settings.get("factor", 1.0)
        return ContextLimits(stated, max(stated, int(min(stretched, MAX_POSITIONS))))
    return ContextLimits(stated, stated, "dynamic" if kind == "dynamic" else "")


def _has_short_factors(settings: Config, stated: int) -> bool:
    """Whether longrope switches factors at its original length. A lone token is not rotated, so 1 is no switch."""
    short = settings.optional("short_factor", list)
    long = settings.optional("long_factor", list)
    kind = settings.optional("rope_type", str) or settings.optional("type", str)
    return kind in ("longrope", "su", "yarn") and short != long and settings.get(ORIGINAL, stated) > 1


def _base_frequencies(theta: float, dim: int) -> Frequencies:
    """Compute frequencies in float32 steps, as training does: a million positions on, a last bit is 0.06 radians."""

    def rounded(values: Frequencies) -> Frequencies:
        return values.astype(np.float32).astype(np.float64)

    return rounded(1 / rounded(float(np.float32(theta)) ** rounded(np.arange(0, dim, 2) / dim)))


def _default(settings: Config, rope: _Unscaled) -> _Scaled:
    return rope.frequencies, 1.0


def _dynamic(settings: Config, rope: _Unscaled) -> _Scaled:
    """Return the unscaled frequencies: dynamic scaling starts past the model's context, where no plan goes."""
    settings.require("factor", float)
    return _default(settings, rope)


def _linear(settings: Config, rope: _Unscaled) -> _Scaled:
    return rope.frequencies / settings.require("factor", float), 1.0


def _blend(frequencies: Frequencies, factor: float, kept: Frequencies) -> Frequencies:
    """Slow each frequency by `factor`, except for the share of it that is `kept`."""
    kept = kept.clip(0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def _llama3(settings: Config, rope: _Unscaled) -> _Scaled:
    low = settings.require("low_freq_factor", float)
    high = settings.require("high_freq_factor", float)
    turns = settings.get(ORIGINAL, rope.context) * rope.frequencies / (2 * math.pi)
    return _blend(rope.frequencies, settings.require("factor", float), (turns - low) / max(high - low, 1e-9)), 1.0


def _yarn(settings: Config, rope: _Unscaled) -> _Scaled:
    settings.unset_zeros("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    original = settings.get(ORIGINAL, rope.context)
    pairs = len(rope.frequencies)
    factor = settings.get("factor", rope.context / original)

    def correction_dim(rotations: float) -> float:
        return pairs * math.log(original / (2 * math.pi * rotations)) / math.log(rope.theta)

    def mscale_for(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    first = correction_dim(settings.get("beta_fast", 32.0))
    last = correction_dim(settings.get("beta_slow", 1.0))
    if settings.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs) - first) / ((last - first) or 0.001)
    mscale = settings.optional("mscale", float)
    mscale_all_dim = settings.optional("mscale_all_dim", float)
    attention_factor = mscale_for(mscale) / mscale_for(mscale_all_dim) if mscale and mscale_all_dim else mscale_for(1)
    return _blend(rope.frequencies, factor, kept), settings.get("attention_factor", attention_factor)


def _divided(settings: Config, rope: _Unscaled, name: str) -> Frequencies:
    factors = settings.require(name, list)
    pairs = len(rope.frequencies)
    if len(factors) != pairs or not all(type(x) in (int, float) and 1e-30 < x < 1e30 for x in factors):
        raise settings.unsupported(name, f"it should be {pairs} positive numbers")
    return rope.frequencies / np.array(factors, np.float64)


def _longrope(settings: Config, rope: _Unscaled) -> _Scaled:
    original = settings.get(ORIGINAL, rope.context)
    growth = max(settings.get("factor", rope.context / original), 1)
    attention_factor = settings.get("attention_factor", math.sqrt(1 + math.log(growth) / math.log(max(original, 2))))
    long = _divided(settings, rope, "long_factor")
    short = _divided(settings, rope, "short_factor")
    return short if _has_short_factors(settings, rope.context) else long, attention_factor


_SCALINGS: dict[str, Callable[[Config, _Unscaled], _Scaled]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
