"""A page of the KV cache. Each head has a part with its slots' keys and then, unless it is latent, their values.

A part has these fields, end to end:

    code      codes               4 bytes a slot                    anchor          a feature is
    float16   2 bytes a feature                                                     code
    int16     2 bytes a feature   float32 scale                                     code * scale
    int8      1 byte a feature    float32 scale                                     code * scale
    int4      2 features a byte   bfloat16 share, bfloat16 scale    like a slot's   level * scale + anchor * share

A `k16v8` cache, which only CPUs have, has int16 keys and int8 values. Any other has the code of its name for both.

An int4 cache's heads, and a k16v8 cache's values, have had a Hadamard transform, which spreads their outliers. Queries
get their keys' transform, and the output gets its values' again, which undoes it. Neighbouring tokens have much in
common, so the first token of an int4 page gives it an anchor, and a slot's codes hold only what its share of the anchor
leaves over. `codegen/kv_codes.py` has the arithmetic.

A head is filled with zeros to `padded_dim` features. How codes are ordered within their field is up to the kernels that
store and read them. `cached_offset` is the order of float16 on a CPU.
"""

from typing import Any

from precast.runtime.plan.manifest import PAGE_SIZE, TensorType
from precast.targets.layout.tiling import round_up
from precast.targets.ops import Cache

WIDEST_VECTOR = 16  # float32 lanes
KEYS, VALUES = 0, 1
CODE_BITS = {"float16": (16, 16), "k16v8": (16, 8), "int8": (8, 8), "int4": (4, 4)}  # of keys and of values


def element_type(cache: Cache) -> str:
    """Return the type of a page's elements, in which all offsets are counted."""
    return "int8" if cache.is_quantized else "float16"


def element_bytes(cache: Cache) -> int:
    """Return the size of one of a page's elements."""
    return 1 if cache.is_quantized else 2


def is_rotated(cache: Cache, kind: int) -> bool:
    """Return whether the keys, or the values, are stored after a Hadamard transform."""
    return cache.has_nibbles or (cache.dtype == "k16v8" and kind == VALUES)


def padded_dim(cache: Cache) -> int:
    """Return how many features are stored for a head. A rotation leaves none of them zero."""
    return round_up(cache.head_dim, 2 * WIDEST_VECTOR if cache.has_nibbles else WIDEST_VECTOR)


def columns(cache: Cache, kind: int) -> int:
    """Return how many elements hold the codes of one slot."""
    return padded_dim(cache) * CODE_BITS[cache.dtype][kind] // (8 * element_bytes(cache))


def cached_offset(cache: Cache, kind: int, slot: Any, column: Any) -> Any:
    """Return where a code lies in its part, if keys are [column, slot] and values [slot, column]."""
    return column * PAGE_SIZE + slot if kind == KEYS else slot * columns(cache, kind) + column


def scale_offset(cache: Cache, kind: int, slot: Any) -> Any:
    """Return where a slot's four bytes of scales start in its part."""
    return PAGE_SIZE * columns(cache, kind) + 4 * slot


def anchor_offset(cache: Cache, kind: int) -> int:
    """Return where the anchor's codes start in their part."""
    return int(scale_offset(cache, kind, PAGE_SIZE))


def part_size(cache: Cache, kind: int) -> int:
    """Return how many elements one head's keys, or its values, take in a page."""
    end = int(scale_offset(cache, kind, PAGE_SIZE if cache.is_quantized else 0))
    return end + (columns(cache, kind) if cache.has_nibbles else 0)


def page_type(cache: Cache) -> TensorType:
    """Return the type of one page: [head, part, element], or [head, element] if the parts differ in size."""
    sizes = [part_size(cache, kind) for kind in ((KEYS,) if cache.latent else (KEYS, VALUES))]
    parts = (len(sizes), sizes[0]) if len(set(sizes)) == 1 else (sum(sizes),)
    return TensorType((cache.heads, *parts), element_type(cache))
