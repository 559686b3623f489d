"""Choose the tiles of attention, and bring its keys and values to shared memory as float16.

    keys       [slot * page * key, feature]    with padded rows
    values     [slot * page * feature, key]    which a latent cache has none of
    exchange   [wave, score, lane] float32     only if waves share out a head's features

Both are in the cache's own order, which has the axis that is summed over last, as a matrix instruction takes it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import tirx

from precast.runtime.errors import ModelError
from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen.tir import Buffer, Expr, allocate, cast, load, splat, store, when
from precast.targets.gpu import kv_cache
from precast.targets.gpu.device import Thread, Vendor, unrolled
from precast.targets.gpu.fragments import LEFT_ROWS
from precast.targets.gpu.pipeline import CHUNK, CHUNK_WORDS, Copy, Filler, view
from precast.targets.gpu.tiles import Tiles
from precast.targets.layout.kv_pages import KEYS, VALUES, element_bytes, padded_dim, page_type
from precast.targets.layout.tiling import ceil_div, largest_divisor, round_up

WAVES = 4
WAVE_FEATURES = 128  # the most whose sums a wave keeps, until every wave has a slice of the head
CHUNK_HALVES = CHUNK // 2


@dataclass(frozen=True)
class AttentionTile:
    """A block's part of attention. A row is one query head of one token, and a wave has `LEFT_ROWS` of them."""

    dim: int  # a head's features, with their padding
    slices: int  # how many waves share out the features of the same rows
    heads: int  # of each token
    pages: int
    stages: int
    key_chunks: int  # the stride of the keys' rows
    has_values: bool

    @property
    def span(self) -> int:
        """The most tokens in a block."""
        return WAVES // self.slices * LEFT_ROWS // self.heads

    @property
    def features(self) -> int:
        """The size of a slice. The last one is moved back to end with the head."""
        return round_up(ceil_div(self.dim, self.slices), 16)

    @property
    def first_value_chunk(self) -> int:
        return self.stages * self.pages * PAGE_SIZE * self.key_chunks

    @property
    def first_exchange_chunk(self) -> int:
        return (
            self.first_value_chunk + self.has_values * self.stages * self.pages * self.dim * PAGE_SIZE // CHUNK_HALVES
        )

    @property
    def chunks(self) -> int:
        scores = WAVES * LEFT_ROWS * self.pages * PAGE_SIZE if self.slices > 1 else 0
        return self.first_exchange_chunk + scores // CHUNK_WORDS


def choose_tile(op: ops.Attend, vendor: Vendor, tiles: Tiles) -> AttentionTile:
    """Return the largest tile that `tiles` allows and that fits shared memory."""
    dim = padded_dim(op.cache)
    slices = next((count for count in (1, 2) if dim <= count * WAVE_FEATURES), WAVES)
    heads = largest_divisor(op.gqa_ratio, WAVES // slices * LEFT_ROWS)
    stride = vendor.fragments.padded(2 * dim, CHUNK) // CHUNK
    most_stages = tiles.attention_stages if vendor.copies and not op.cache.is_quantized else 1
    largest = AttentionTile(dim, slices, heads, tiles.attention_pages, most_stages, stride, not op.cache.latent)
    smaller = (replace(largest, pages=1, stages=stages) for stages in range(most_stages, 0, -1))
    for tile in (largest, *smaller):
        if tile.chunks * CHUNK <= vendor.shared_bytes:
            return tile
    raise ModelError(f"Heads of {op.cache.head_dim} features do not fit a GPU's shared memory. Use a CPU target.")


class StagedPages:
    """One KV head's pages on their way through shared memory. Keys from position `stop` on may hold anything.

    `page(step, i)` is the number in the pool of a step's page, and `origin(step)` the position of its first key.
    """

    def __init__(
        self,
        cache: ops.Cache,
        pool: Buffer,
        thread: Thread,
        tile: AttentionTile,
        shared: Buffer,
        *,
        head: Expr,
        page: Callable[[Expr, Expr], Expr],
        origin: Callable[[Expr], Expr],
        stop: Expr,
    ) -> None:
        self._cache = cache
        self._pool = pool
        self._thread = thread
        self._tile = tile
        self._shared = shared
        self._head = head
        self._page = page
        self._origin = origin
        self._stop = stop
        self._kinds = (KEYS,) if cache.latent else (KEYS, VALUES)
        self._halves = view(shared, "float16")
        self._words = view(pool, "int32")
        self._turns = ceil_div(kv_cache.count_code_words(cache), thread.count)
        self._held = allocate((len(self._kinds), tile.pages, self._turns), "int32")
        self.fillers: list[Filler] = [self] if cache.is_quantized else list(map(self._copy, self._kinds))

    def _first_chunk(self, step: Expr, i: Expr, kind: int) -> Expr:
        """Return where the keys or the values of a step's page start in the pool."""
        heads, kinds, size = page_type(self._cache).shape
        return ((self._page(step, i) * heads + self._head) * kinds + kind) * (
            size * element_bytes(self._cache) // CHUNK
        )

    def _copy(self, kind: int) -> Copy:
        tile = self._tile
        row_chunks = tile.dim // CHUNK_HALVES

        def locate(i: Expr, step: Expr) -> Callable[[Expr], Expr]:
            first = self._first_chunk(step, i, kind)
            return lambda chunk: first + chunk

        def place(slot: Expr, i: Expr, chunk: Expr) -> Expr:
            page = slot * tile.pages + i
            if kind == VALUES:
                return tile.first_value_chunk + page * PAGE_SIZE * row_chunks + chunk
            return (page * PAGE_SIZE + chunk // row_chunks) * tile.key_chunks + chunk % row_chunks

        sizes = tile.pages, PAGE_SIZE * row_chunks
        return Copy(self._thread, self._shared, self._pool, *sizes, origin=lambda i: i, locate=locate, place=place)

    def _store(self, kind: int, page: Expr, key: Expr, feature: Expr, value: Expr) -> None:
        tile = self._tile
        if kind == KEYS:
            place = (page * PAGE_SIZE + key) * tile.key_chunks * CHUNK_HALVES + feature
        else:
            place = tile.first_value_chunk * CHUNK_HALVES + (page * tile.dim + feature) * PAGE_SIZE + key
        store(self._halves, place, value=cast("float16", value))

    @contextmanager
    def _each_word(self, step: Expr, kind: int) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Loop over a thread's words of codes: each one's page, its turn, where its part starts, and its number."""
        with unrolled(self._tile.pages) as i:
            first = self._first_chunk(step, i, kind) * CHUNK_WORDS
            with unrolled(self._turns) as turn:
                number = turn * self._thread.count + self._thread.number
                with when(number < kv_cache.count_code_words(self._cache)):
                    yield i, turn, first, number

    def fetch(self, step: Expr) -> None:
        """Load the codes of a quantized cache."""
        for kind in self._kinds:
            with self._each_word(step, kind) as (i, turn, first, number):
                store(self._held, kind, i, turn, value=load(self._words, first + number))

    def deposit(self, step: Expr) -> None:
        """Decode the codes of a quantized cache."""
        for kind in self._kinds:
            with self._each_word(step, kind) as (i, turn, first, number):
                word = load(self._held, kind, i, turn)
                with kv_cache.decode_word(self._cache, kind, self._words, first, number, word) as (key, feature, value):
                    is_stored = self._origin(step) + cast("int32", i * PAGE_SIZE + key) < self._stop
                    self._store(kind, i, key, feature, tirx.Select(is_stored, value, splat(0.0, 1)))

    def clear_unstored(self, step: Expr, slot: Expr) -> None:
        """Zero the values from `stop` on, since a weight of zero does not cancel a NaN. The whole block must."""
        if self._cache.is_quantized:
            return
        tile = self._tile
        keys = tile.pages * PAGE_SIZE
        with when((excess := self._origin(step) + keys - self._stop) > 0):
            with self._thread.strided(excess * tile.dim) as i:
                key = keys - 1 - i // tile.dim
                page = slot * tile.pages + key // PAGE_SIZE
                self._store(self._kinds[-1], page, key % PAGE_SIZE, i % tile.dim, splat(0.0, 1))
            self._thread.vendor.barrier()
