"""The layout of a page of the KV cache."""

from typing import Any

from precast.runtime.plan.manifest import PAGE_SIZE, TensorType
from precast.targets.layout.tiling import round_up
from precast.targets.ops import Cache

WIDEST_VECTOR = 16  # float32 lanes; a cached head is padded to a multiple of this
KEYS, VALUES = 0, 1


def cached_offset(cache: Cache, kind: int, slot: Any, feature: Any) -> Any:
    """Return where a feature lies among one head's keys or values in a page."""
    return feature * PAGE_SIZE + slot if kind == KEYS else slot * round_up(cache.head_dim, WIDEST_VECTOR) + feature


def scale_offset(cache: Cache, slot: Any) -> Any:
    """Return where the bytes of a slot's scale start, in an int8 cache."""
    return PAGE_SIZE * round_up(cache.head_dim, WIDEST_VECTOR) + 4 * slot


def page_type(cache: Cache) -> TensorType:
    """Return a page's type: [head, keys or values, ...].

    Keys are [feature, slot] and values [slot, feature]. In an int8 cache, each is followed by the bytes of a
    float32 scale for each slot. A latent cache has only keys.
    """
    size = PAGE_SIZE * (round_up(cache.head_dim, WIDEST_VECTOR) + (4 if cache.dtype == "int8" else 0))
    return TensorType((cache.heads, 1 if cache.latent else 2, size), cache.dtype)
