"""Rotary position embeddings: from a config's settings to tables of cosines and sines."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from precast.compiler.export.config import Config

Frequencies = NDArray[np.float64]
ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    """The angle that each pair of features turns by for each position, and a gain on both."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    short: tuple[float, ...] = ()  # longrope's frequencies for a context of up to `short_context`
    short_context: int = 0

    def within(self, context: int) -> "Rope":
        """Cached keys cannot be turned again as a sequence grows, so a plan's context settles the frequencies."""
        return Rope(self.short if context <= self.short_context else self.frequencies, self.gain)

    def table(self, function: np.ufunc, positions: int) -> NDArray[np.float32]:
        """[positions, pairs] of `np.cos` or `np.sin`. Angles are float32 products, as they were in training."""
        angles = np.outer(np.arange(positions, dtype=np.float32), np.array(self.frequencies, np.float32))
        table: NDArray[np.float32] = (function(angles.astype(np.float64)) * self.gain).astype(np.float32)
        return table


@dataclass(frozen=True)
class _Unscaled:
    frequencies: Frequencies
    theta: float
    context: int


def read_rope(config: Config, dim: int, context: int) -> Rope:
    """The rope of a model that has only one, over `dim` features of each head."""
    return rope_from(rope_settings(config), dim, context)


def rope_settings(config: Config) -> Config:
    """Takes transformers 4's `rope_theta` and `rope_scaling`, or 5's `rope_parameters`."""
    modern, legacy = config.get("rope_parameters", {}), config.get("rope_scaling", {})
    fields = {name: value for name, value in (modern | legacy).items() if value is not None}
    fields.setdefault("rope_theta", config.get("rope_theta", 10000.0))
    if original := config.optional(ORIGINAL, int):
        fields[ORIGINAL] = original
    return Config(fields, "config.json's " + ("rope_scaling" if legacy else "rope_parameters"))


def rope_from(settings: Config, dim: int, context: int, aliases: Mapping[str, str] | None = None) -> Rope:
    """`aliases` are a family's own names for rope types."""
    theta, old_spelling = settings.require("rope_theta", float), settings.optional("type", str)
    named = settings.optional("rope_type", str) or old_spelling or "default"
    if (kind := (aliases or {}).get(named, named)) not in _SCALINGS:
        field = "type" if named == old_spelling else "rope_type"
        raise settings.unsupported(field, f"the rope types implemented are {', '.join(_SCALINGS)}")
    rope = _SCALINGS[kind](settings, _Unscaled(theta ** -(np.arange(0, dim, 2) / dim), theta, context))
    settings.ignore(ORIGINAL, "finetuned")
    for name in settings.unread():
        raise settings.unsupported(name)
    return rope


def _default(settings: Config, rope: _Unscaled) -> Rope:
    return Rope(tuple(rope.frequencies))


def _dynamic(settings: Config, rope: _Unscaled) -> Rope:
    """This scaling starts only past the model's context, which a plan never exceeds."""
    settings.require("factor", float)
    return _default(settings, rope)


def _linear(settings: Config, rope: _Unscaled) -> Rope:
    return Rope(tuple(rope.frequencies / settings.require("factor", float)))


def _blend(frequencies: Frequencies, factor: float, kept: Frequencies) -> tuple[float, ...]:
    """Slow each frequency by `factor`, except for the share of it that is `kept`."""
    kept = kept.clip(0, 1)
    return tuple(frequencies * (kept + (1 - kept) / factor))


def _llama3(settings: Config, rope: _Unscaled) -> Rope:
    low, high = settings.require("low_freq_factor", float), settings.require("high_freq_factor", float)
    turns = settings.get(ORIGINAL, rope.context) * rope.frequencies / (2 * math.pi)
    return Rope(_blend(rope.frequencies, settings.require("factor", float), (turns - low) / max(high - low, 1e-9)))


def _yarn(settings: Config, rope: _Unscaled) -> Rope:
    original, pairs = settings.get(ORIGINAL, rope.context), len(rope.frequencies)
    factor = settings.get("factor", rope.context / original)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / math.log(rope.theta)

    def gain_for(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(settings.get("beta_fast", 32.0)), pair_that_turns(settings.get("beta_slow", 1.0))
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs) - first) / ((last - first) or 0.001)
    some, every = settings.optional("mscale", float), settings.optional("mscale_all_dim", float)
    gain = gain_for(some) / gain_for(every) if some and every else gain_for(1)
    return Rope(_blend(rope.frequencies, factor, kept), settings.get("attention_factor", gain))


def _longrope(settings: Config, rope: _Unscaled) -> Rope:
    def slowed(name: str) -> tuple[float, ...]:
        factors, pairs = settings.require(name, list), len(rope.frequencies)
        if len(factors) != pairs or not all(type(x) in (int, float) and 0 < x < math.inf for x in factors):
            raise settings.unsupported(name, f"it should be {pairs} positive numbers")
        return tuple(rope.frequencies / factors)

    original = settings.get(ORIGINAL, rope.context)
    growth = max(settings.get("factor", rope.context / original), 1)
    gain = settings.get("attention_factor", math.sqrt(1 + math.log(growth) / math.log(max(original, 2))))
    return Rope(slowed("long_factor"), gain, slowed("short_factor"), original)


_SCALINGS: dict[str, Callable[[Config, _Unscaled], Rope]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
