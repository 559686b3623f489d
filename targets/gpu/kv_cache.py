"""Store keys and values in a GPU's pages, and decode them. `layout/kv_pages.py` says what a page holds.

Keys are [slot, column] and values [column, slot], so that the axis that attention sums over comes last in both.

A warp stores one head of one token, with feature `32 * piece + lane` in each lane. In an int4 cache, a byte has an even
feature in its low nibble and the next in its high one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tvm import tirx

from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen import kv_codes
from precast.targets.codegen.kv_codes import Head, Lanes
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    bitcast,
    cast,
    index,
    let,
    load,
    page_number,
    splat,
    store,
    when,
)
from precast.targets.gpu.device import WARP_SIZE, Thread, unrolled
from precast.targets.gpu.rowwise import head_feature
from precast.targets.layout.kv_pages import KEYS, VALUES, anchor_offset, columns, padded_dim, scale_offset


def head_features(cache: ops.Cache, thread: Thread) -> list[Expr]:
    """Return the feature that a lane has in each piece of a head. The last may be past the head's end."""
    return [thread.lane + start for start in range(0, padded_dim(cache), WARP_SIZE)]


def rotated(cache: ops.Cache, thread: Thread, head: Head) -> Head:
    """Take a head to the basis of the cache, or back from it. The whole warp must call it."""
    return kv_codes.rotate(head, _lanes(thread)) if cache.has_nibbles else head


def read_head(
    op: ops.Attend, args: Arguments, thread: Thread, rows: ops.Rows, rotary: ops.Rotary | None, head: Expr, token: Expr
) -> Head:
    """Return a head with RoPE applied, in the basis of the cache. The whole warp must call it."""
    head_dim = op.cache.head_dim
    pieces = []
    for feature in head_features(op.cache, thread):
        pieces.append(Variable(splat(0.0, 1)))
        with when(feature < head_dim):
            pieces[-1].set(head_feature(args[rows], token, head * head_dim, feature, rotary, args))
    return rotated(op.cache, thread, [let(piece.get()) for piece in pieces])


def store_kv(op: ops.Attend, keys: ops.Rows, values: ops.Rows, args: Arguments, thread: Thread) -> None:
    """Store the key, with RoPE applied, and the value of the token and the head that are `thread.block`."""
    assert op.cache.dtype != "k16v8", "only CPUs have a k16v8 cache"
    _store_head(op, args, thread, KEYS, keys, op.key_rotary)
    if not op.cache.latent:
        _store_head(op, args, thread, VALUES, values, None)


def _store_head(
    op: ops.Attend, args: Arguments, thread: Thread, kind: int, rows: ops.Rows, rotary: ops.Rotary | None
) -> None:
    cache = op.cache
    token, head = thread.block
    position = let(index(load(args[ops.POSITIONS], token)))
    part = (args[cache], page_number(args, token, position // PAGE_SIZE), head, kind)
    slot = let(position % PAGE_SIZE)
    features = head_features(cache, thread)
    lanes = _lanes(thread)
    read = partial(read_head, op, args, thread, rows, rotary, head)

    def store_codes(codes: Head, offset: Callable[[Expr], Expr]) -> None:
        for feature, code in zip(features, codes, strict=True):
            if cache.has_nibbles:
                pair = let(code | lanes.exchange(code, 1) << 4)
                with when(thread.lane % 2 == 0):
                    store(*part, offset(feature // 2), value=cast("int8", pair))
            else:
                with when(feature < padded_dim(cache)):
                    store(*part, offset(feature), value=cast(cache.dtype, code))

    codes = read(token)
    if cache.has_nibbles:
        stored = [load(*part, anchor_offset(cache, kind) + feature // 2) for feature in features]
        stored = [cast("int32", pair) >> 4 * (lanes.number & 1) & 15 for pair in stored]
        anchor = kv_codes.find_anchor(args, token, slot, lanes, read, stored)
        with when(slot == 0):
            store_codes(anchor, lambda column: anchor_offset(cache, kind) + column)
        codes, scales = kv_codes.quantize_nibbles(codes, anchor, lanes)
    elif cache.is_quantized:
        codes, scales = kv_codes.quantize(codes, lanes, 127)
    store_codes(codes, partial(_code_offset, cache, kind, slot))
    if cache.is_quantized:
        with when(thread.lane < 4):
            byte = cast("int8", bitcast("int32", scales) >> 8 * lanes.number)
            store(*part, scale_offset(cache, kind, slot) + thread.lane, value=byte)


def _code_offset(cache: ops.Cache, kind: int, slot: Expr, column: Expr) -> Expr:
    return slot * columns(cache, kind) + column if kind == KEYS else column * PAGE_SIZE + slot


def count_code_words(cache: ops.Cache) -> int:
    """Return how many int32 hold the codes of one part of a quantized page."""
    return PAGE_SIZE * columns(cache, KEYS) // 4


@contextmanager
def decode_word(
    cache: ops.Cache, kind: int, words: Buffer, first: Expr, number: Expr, word: Expr
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loop over the slot, feature and value of each code in word `number` of the part that starts at `words[first]`."""
    width = columns(cache, kind)
    with unrolled(4) as byte, unrolled(2 if cache.has_nibbles else 1) as nibble:
        offset = 4 * number + byte
        slot, column = (offset // width, offset % width) if kind == KEYS else (offset % PAGE_SIZE, offset // PAGE_SIZE)
        scales = let(load(words, first + scale_offset(cache, kind, 0) // 4 + slot))
        code = word >> cast("int32", 8 * byte + 4 * nibble)
        if cache.has_nibbles:
            anchors = load(words, first + anchor_offset(cache, kind) // 4 + column // 4)
            anchor = anchors >> cast("int32", column % 4 * 8 + 4 * nibble)
            scale, share = kv_codes.scale_and_share(scales)
            own, base = (cast("float32", kv_codes.level(x)) for x in (code, anchor))
            yield slot, 2 * column + nibble, own * scale + base * share
        else:
            yield slot, column, cast("float32", code << 24 >> 24) * bitcast("float32", scales)


def _lanes(thread: Thread) -> Lanes:
    number = let(cast("int32", thread.lane))
    return Lanes(WARP_SIZE, number, thread.vendor.shuffle_xor, lambda x: cast("int32", tirx.nearbyint(x)))
