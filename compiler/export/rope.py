"""Rotary position embeddings: from a config's settings to tables of cosines and sines."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from precast.compiler.export.config import Config

Frequencies = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    """The angle that each pair of features turns by for each position, and a gain on both."""

    frequencies: tuple[float, ...]
    gain: float = 1.0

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
    """Takes transformers 4's `rope_theta` and `rope_scaling`, or 5's `rope_parameters`."""
    modern, legacy = config.get("rope_parameters", {}), config.get("rope_scaling", {})
    settings = Config({**modern, **legacy}, "config.json's " + ("rope_scaling" if legacy else "rope_parameters"))
    theta = settings.get("rope_theta", config.get("rope_theta", 10000.0))
    old_spelling = settings.optional("type", str)
    kind = settings.optional("rope_type", str) or old_spelling or "default"
    if kind not in _SCALINGS:
        field = "type" if kind == old_spelling else "rope_type"
        raise settings.unsupported(field, f"the rope types implemented are {', '.join(_SCALINGS)}")
    frequencies, gain = _SCALINGS[kind](settings, _Unscaled(theta ** -(np.arange(0, dim, 2) / dim), theta, context))
    for name in settings.unread():
        if name not in ("original_max_position_embeddings", "finetuned"):
            raise settings.unsupported(name)
    return Rope(tuple(frequencies.tolist()), gain)


def _default(settings: Config, rope: _Unscaled) -> tuple[Frequencies, float]:
    return rope.frequencies, 1.0


def _dynamic(settings: Config, rope: _Unscaled) -> tuple[Frequencies, float]:
    """This scaling starts only past the model's context, which a plan never exceeds."""
    settings.require("factor", float)
    return rope.frequencies, 1.0


def _linear(settings: Config, rope: _Unscaled) -> tuple[Frequencies, float]:
    return rope.frequencies / settings.require("factor", float), 1.0


def _blend(frequencies: Frequencies, factor: float, kept: Frequencies) -> Frequencies:
    """Slow each frequency by `factor`, except for the share of it that is `kept`."""
    kept = kept.clip(0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def _llama3(settings: Config, rope: _Unscaled) -> tuple[Frequencies, float]:
    low, high = settings.require("low_freq_factor", float), settings.require("high_freq_factor", float)
    turns = settings.get("original_max_position_embeddings", rope.context) * rope.frequencies / (2 * math.pi)
    return _blend(rope.frequencies, settings.require("factor", float), (turns - low) / max(high - low, 1e-9)), 1.0


def _yarn(settings: Config, rope: _Unscaled) -> tuple[Frequencies, float]:
    original, pairs = settings.get("original_max_position_embeddings", rope.context), len(rope.frequencies)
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
    return _blend(rope.frequencies, factor, kept), settings.get("attention_factor", gain)


_SCALINGS: dict[str, Callable[[Config, _Unscaled], tuple[Frequencies, float]]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
}
