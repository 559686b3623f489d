"""Store keys and values in a CPU's pages. `layout/kv_pages.py` says what a page holds, and this is the codes' order:

    float16    keys [feature, slot], values [slot, feature]
    integers   tiles of 16 features, in which a lane of a dot product finds its codes side by side. A tile of keys is
               [pair, slot, 2 features in a row], and one of values [quad, feature, slots 2q, 2q + 8, 2q + 1, 2q + 9]
    latent     [slot, feature]

In an int4 cache, a byte has a feature of an even tile in its low nibble, and that of the next tile in its high one.
"""

import math
from functools import partial

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen import kv_codes
from precast.targets.codegen.kv_codes import Head, Lanes
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    allocate,
    bitcast,
    cast,
    index,
    lanes_of,
    let,
    load,
    loop,
    opaque,
    page_number,
    splat,
    store,
    when,
)
from precast.targets.cpu.rowwise import read_head
from precast.targets.cpu.vector import nearest_integer, parallel
from precast.targets.layout import kv_pages
from precast.targets.layout.kv_pages import KEYS, VALUES, WIDEST_VECTOR, anchor_offset, padded_dim, scale_offset

TILE = WIDEST_VECTOR  # features
PAIRS = TILE // 2  # of features, in a tile of keys
QUADS = PAGE_SIZE // 4  # of slots, in a tile of values
SETS = PAGE_SIZE // 2  # a quad's two halves each hold two slots this far apart

# No sum of products can exceed the product of its factors' norms, so bounding those keeps a score within an int32.
INT32_MAX = 2**31 - 1
LONGEST_KEY = math.isqrt(INT32_MAX)
TOP_WORD = 2**15 - 1
TOP_BYTE = 2**7 - 1


class Pages:
    """A layer's cache as [head, keys or values, page], so that what a head reads of consecutive pages is one stream.

    Only the CPU's attention kernels read the cache, so they are free to order it differently from its declared shape.
    """

    def __init__(self, cache: ops.Cache, args: Arguments) -> None:
        self._cache = cache
        self._num_pages, *page = args[cache].shape
        self.flat = T.decl_buffer(
            [self._num_pages * math.prod(page)], kv_pages.element_type(cache), data=args[cache].data
        )

    def start(self, page: Expr, head: Expr, kind: int) -> Expr:
        """Return the offset in `flat` of one head's keys or values in a page."""
        sizes = [kv_pages.part_size(self._cache, own) for own in (KEYS, VALUES)]
        return opaque((head * sum(sizes) + sum(sizes[:kind])) * self._num_pages + page * sizes[kind])

    def scales(self, start: Expr, kind: int, slot: Expr, slots: int) -> Expr:
        """Load the scales of some slots of the part at `start`, as an int32 for each."""
        return let(bitcast("int32", load(self.flat, start + scale_offset(self._cache, kind, slot), lanes=4 * slots)))

    def levels(self, row: Expr, tile: Expr) -> Expr:
        """Load the levels of one tile of a row of nibbles, such as an anchor, as float32."""
        pairs = cast("int16", load(self.flat, row + tile // 2 * TILE, lanes=TILE))
        return let(cast("float32", kv_codes.level(pairs >> splat(cast("int16", tile % 2 * 4), TILE))))


def vector_lanes() -> Lanes:
    """Return the lanes of a vector of `TILE` features."""

    def exchange(value: Expr, distance: int) -> Expr:
        return tirx.Shuffle([value], [lane ^ distance for lane in range(TILE)])

    return Lanes(TILE, tirx.Ramp(splat(0, 1, "int32"), splat(1, 1, "int32"), TILE), exchange, nearest_integer)


def head_in_basis(
    cache: ops.Cache, kind: int, args: Arguments, rows: ops.Rows, rotary: ops.Rotary | None, head: Expr, token: Expr
) -> Head:
    """Return a head with RoPE applied and zeros after it, rotated if the cache's keys, or its values, are."""
    size = padded_dim(cache)
    features = allocate((size,), "float32")
    for start in range(cache.head_dim // TILE * TILE, size, TILE):
        store(features, start, value=splat(0.0, TILE))
    read_head(args[rows], token, head, cache.head_dim, rotary, args, lambda i, x: store(features, i, value=x))
    pieces = [let(load(features, start, lanes=TILE)) for start in range(0, size, TILE)]
    return kv_codes.rotate(pieces, vector_lanes()) if kv_pages.is_rotated(cache, kind) else pieces


def unrotate(cache: ops.Cache, features: Buffer, *row: Expr) -> None:
    """Take one row of `features` back from the basis of the cached values."""
    if kv_pages.is_rotated(cache, VALUES):
        starts = range(0, padded_dim(cache), TILE)
        pieces = kv_codes.rotate([load(features, *row, start, lanes=TILE) for start in starts], vector_lanes())
        for start, piece in zip(starts, pieces, strict=True):
            store(features, *row, start, value=piece)


def quantize_query(cache: ops.Cache, head: Head) -> tuple[Head, Expr]:
    """Return a query's codes, as large as they can be with no product with a key overflowing, and their scale."""
    longest_key = LONGEST_KEY if cache.dtype == "k16v8" else TOP_BYTE * _root_dim(cache)
    codes, scale = kv_codes.quantize(head, vector_lanes(), TOP_WORD, INT32_MAX // longest_key - _root_dim(cache))
    return codes, _first_lane(scale)


def store_kv(op: ops.Attend, keys: ops.Rows, values: ops.Rows, args: Arguments) -> None:
    """Write the loop that applies RoPE to the step's keys, and stores its keys and values in their pages."""
    kinds = [(KEYS, keys, op.key_rotary), (VALUES, values, None)][: 1 if op.cache.latent else 2]
    with parallel(op.cache.heads * len(kinds) * args.tokens) as task:
        part = opaque(task // args.tokens)
        token = opaque(task % args.tokens)
        for kind, rows, rotary in kinds:
            with when(part % len(kinds) == kind):
                _store_head(op.cache, args, kind, rows, rotary, opaque(part // len(kinds)), token)


def _store_head(
    cache: ops.Cache, args: Arguments, kind: int, rows: ops.Rows, rotary: ops.Rotary | None, head: Expr, token: Expr
) -> None:
    pages = Pages(cache, args)
    position = let(index(load(args[ops.POSITIONS], token)))
    start = pages.start(page_number(args, token, position // PAGE_SIZE), head, kind)
    slot = opaque(position % PAGE_SIZE)
    lanes = vector_lanes()
    read = partial(head_in_basis, cache, kind, args, rows, rotary, head)
    is_wide = cache.dtype == "k16v8" and kind == KEYS

    def pack(codes: Head) -> Buffer:
        if cache.has_nibbles:
            codes = [low | high << splat(4, TILE, "int32") for low, high in zip(codes[::2], codes[1::2], strict=True)]
        element = kv_pages.element_type(cache)
        row = allocate((kv_pages.columns(cache, kind),), element)
        for i, piece in enumerate(codes):
            piece = bitcast(element, cast("int16" if is_wide else element, piece))
            store(row, i * lanes_of(piece), value=piece)
        return row

    codes = read(token)
    if cache.has_nibbles:
        anchor_start = start + anchor_offset(cache, kind)
        pairs = [load(pages.flat, anchor_start + i * TILE, lanes=TILE) for i in range(len(codes) // 2)]
        stored = [cast("int32", pair) >> splat(shift, TILE, "int32") for pair in pairs for shift in (0, 4)]
        anchor = kv_codes.find_anchor(args, token, slot, lanes, read, stored)
        with when(slot == 0):
            store(pages.flat, anchor_start, value=load(pack(anchor), 0, lanes=len(pairs) * TILE))
        codes, scales = kv_codes.quantize_nibbles(codes, anchor, lanes)
    elif is_wide:
        codes, scales = kv_codes.quantize(codes, lanes, TOP_WORD, LONGEST_KEY - _root_dim(cache))
    elif cache.is_quantized:
        codes, scales = kv_codes.quantize(codes, lanes, TOP_BYTE)
    if cache.is_quantized:
        store(pages.flat, start + scale_offset(cache, kind, slot), value=bitcast("int8", _first_lane(scales)))

    row = pack(codes)
    in_tiles = cache.is_quantized and not cache.latent
    together = (4 if is_wide else 2) if in_tiles and kind == KEYS else 1  # elements that stay side by side
    with loop(kv_pages.columns(cache, kind) // together) as i:
        if not in_tiles:
            offset = kv_pages.cached_offset(cache, VALUES if cache.latent else kind, slot, i)
        elif kind == KEYS:
            offset = (i * PAGE_SIZE + slot) * together
        else:
            offset = ((i // TILE * QUADS + slot % SETS // 2) * TILE + i % TILE) * 4 + slot % 2 * 2 + slot // SETS
        store(pages.flat, start + offset, value=load(row, i * together, lanes=together))


def _root_dim(cache: ops.Cache) -> int:
    """Return a bound on the norm of a head of ones, which is twice what rounding can add to a norm."""
    return math.isqrt(padded_dim(cache)) + 1


def _first_lane(vector: Expr) -> Expr:
    return let(tirx.Shuffle([vector], [0]))
