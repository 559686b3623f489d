"""Paged causal attention on a GPU, in three launches: store keys and values, attend, and merge the splits.

    query, output   [tokens, heads * head_dim]
    cache           [pages, kv_heads, keys or values, page], so that a head's page is copied by whole 16-byte loads
    partials        [tokens * splits, heads, head_dim + 2]: the weighted values, the maximum score, the weights' sum

A block takes a span of consecutive tokens of one sequence and the query heads that share a KV head, and walks tiles of
pages through shared memory with an online softmax. A decode step would leave the GPU idle, so each sequence's tiles
are split among several blocks. The grid depends only on the number of tokens, so a step can be replayed as a graph.
"""

from dataclasses import dataclass

from tvm import tirx

from precast.runtime.errors import ModelError
from precast.runtime.plan.manifest import PAGE_SIZE, TensorType
from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
    index,
    let,
    load,
    loop,
    page_number,
    splat,
    store,
    when,
)
from precast.targets.gpu import kv_cache
from precast.targets.gpu.device import WARP_SIZE, Thread, Vendor, launch, tanh
from precast.targets.gpu.kv_cache import attended_dim
from precast.targets.layout.kv_pages import KEYS, VALUES, element_bytes, page_type
from precast.targets.layout.tiling import ceil_div, largest_divisor

THREADS = 128
MAX_SPLITS = 32
MAX_HEADS = 8  # query heads in a block
MAX_SPAN = 8  # tokens in a block
MAX_ROWS = 32  # heads times tokens in a block
MAX_TILE_PAGES = 4
QUERY_FLOATS = 2048  # the queries' part of the 48 KiB of shared memory
TILE_BYTES = 34 << 10  # the keys' and values' part
LOAD_BYTES = 16  # the widest load of one thread
MASKED = -1e30  # the score of a key that a query cannot see
MAX, SUM, RESCALE = range(3)  # the fields of a row's online softmax


def scratch(op: ops.Attend, max_tokens: int) -> list[TensorType]:
    """Return the type of `partials`. Its rows suffice because tokens times splits is at most `max_tokens`."""
    return [TensorType((max_tokens, op.query.width // op.cache.head_dim, attended_dim(op.cache) + 2), "float32")]


def attend(op: ops.Attend, args: Arguments, vendor: Vendor, max_tokens: int) -> None:
    """Write the three launches of the attention kernel."""
    head_dim = op.cache.head_dim
    heads = largest_divisor(op.gqa_ratio, min(MAX_HEADS, QUERY_FLOATS // attended_dim(op.cache)))
    splits = let(tirx.min(index(MAX_SPLITS), max_tokens // tirx.max(args.tokens, index(1))))
    if op.key and op.value:
        kv_cache.store_kv(op, op.key, op.value, args, vendor)
    with launch(vendor, [args.tokens, op.query.width // head_dim // heads, splits], THREADS) as thread:
        _attend_span(op, args, thread, heads, splits)
    _merge_splits(op, args, vendor, splits)


class _SharedMemory:
    """A block's tiles in shared memory, and their sizes."""

    def __init__(self, cache: ops.Cache, heads: int) -> None:
        page = page_type(cache)
        fitting = TILE_BYTES // (page.nbytes // cache.heads)
        if not fitting:
            raise ModelError(f"Heads of {cache.head_dim} features do not fit a GPU's shared memory. Use a CPU target.")
        self.pages = largest_divisor(MAX_TILE_PAGES, fitting)
        self.keys = self.pages * PAGE_SIZE
        self.span = largest_divisor(MAX_SPAN, min(QUERY_FLOATS // attended_dim(cache), MAX_ROWS) // heads)
        self.kv = allocate((self.pages, *page.shape[1:]), page.dtype, "shared")  # [page, KEYS or VALUES, offset]
        self.queries = allocate((self.span, attended_dim(cache), heads), "float32", "shared")  # [token, feature, head]
        self.scores = allocate((self.span, self.keys, heads), "float32", "shared")  # [token, key, head]
        self.softmax = allocate((3, self.span * heads), "float32", "shared")  # [field, token * heads + head]


def _attend_span(op: ops.Attend, args: Arguments, thread: Thread, heads: int, splits: Expr) -> None:
    """Find a block's tokens and its split of their key tiles, and attend.

    There is a block for every token, but only the block of the first token of each span does any work.
    """
    token = thread.block[0]
    first_head = let(thread.block[1] * heads)
    shared = _SharedMemory(op.cache, heads)
    starts = args[ops.TABLE_STARTS]
    position = let(index(load(args[ops.POSITIONS], token)))
    follows = tirx.all(token > 0, load(starts, tirx.max(token - 1, index(0))) == load(starts, token))
    with when(tirx.any(position % shared.span == 0, tirx.Not(follows))):
        counter = Variable(index(1))
        room = tirx.min(shared.span - position % shared.span, args.tokens - token)
        with loop(room - 1) as i, when(load(starts, token + i + 1) == load(starts, token)):
            counter.set(counter.get() + 1)
        count = let(counter.get())
        earliest = index(0) if op.window is None else tirx.max(position - op.window, index(0))
        end_tile = let(ceil_div(position + count, shared.keys))
        split_tiles = let(ceil_div(end_tile - earliest // shared.keys, splits))
        first_tile = let(earliest // shared.keys + thread.block[2] * split_tiles)
        block = _Block(op, args, thread, shared, splits, first_head, heads, token, position, count)
        block.run(first_tile, let(tirx.min(split_tiles, end_tile - first_tile)))


@dataclass(frozen=True)
class _Block:
    """The online softmax of `heads` query heads of `count` consecutive tokens of one sequence."""

    op: ops.Attend
    args: Arguments
    thread: Thread
    shared: _SharedMemory
    splits: Expr
    first_head: Expr
    heads: int
    token: Expr  # the first, as a row of the step
    position: Expr  # of that token in its sequence
    count: Expr

    def run(self, first_tile: Expr, tiles: Expr) -> None:
        """Attend to `tiles` tiles of keys from `first_tile` on, and store the softmax states in `partials`."""
        thread = self.thread
        heads = range(self.heads)
        barrier = self.thread.vendor.barrier
        head_dim = attended_dim(self.op.cache)
        turns = ceil_div(self.shared.span * head_dim, THREADS)
        places = [let(turn * THREADS + thread.number) for turn in range(turns)]
        # The token and the feature of each output that this thread accumulates, with a sum for each head.
        owned = [(place // head_dim, place % head_dim, [Variable(splat(0.0, 1)) for _ in heads]) for place in places]
        self._load_queries()
        with loop(tiles) as i:
            origin = let((first_tile + i) * self.shared.keys)
            self._load_tile(origin)
            barrier()
            self._score(origin)
            barrier()
            self._exponentiate()
            barrier()
            for row, feature, sums in owned:
                with when(row < self.count):
                    self._add_values(origin, row, feature, sums)
            barrier()
        for row, feature, sums in owned:
            with when(row < self.count):
                slot = (self.token + row) * self.splits + thread.block[2]
                (partials,) = self.args.scratch
                for head, total in enumerate(sums):
                    store(partials, slot, self.first_head + head, feature, value=total.get())
                    with when(feature < 2):
                        state = load(self.shared.softmax, feature, row * self.heads + head)  # MAX and SUM
                        store(partials, slot, self.first_head + head, head_dim + feature, value=state)

    def _load_queries(self) -> None:
        """Copy the queries to shared memory, scaled and with RoPE applied, and reset the softmax states."""
        op = self.op
        warps = THREADS // WARP_SIZE
        with loop(ceil_div(self.count * self.heads - self.thread.warp, warps)) as turn:
            number = let(turn * warps + self.thread.warp)
            row = number // self.heads
            head = number % self.heads
            query = kv_cache.read_head(
                op, self.args, self.thread, op.query, op.query_rotary, self.first_head + head, self.token + row
            )
            for feature, value in zip(kv_cache.head_features(op.cache, self.thread), query, strict=True):
                with when(feature < attended_dim(op.cache)):
                    store(self.shared.queries, row, feature, head, value=value * splat(op.scale, 1))
        with when(self.thread.number < self.shared.span * self.heads):
            store(self.shared.softmax, MAX, self.thread.number, value=splat(MASKED, 1))
            store(self.shared.softmax, SUM, self.thread.number, value=splat(0.0, 1))
        self.thread.vendor.barrier()

    def _load_tile(self, origin: Expr) -> None:
        """Copy the tile that starts at position `origin` to shared memory. Unseen pages repeat a seen one."""
        op = self.op
        size = int(self.shared.kv.shape[2])
        lanes = LOAD_BYTES // element_bytes(op.cache)
        key_head = self.first_head // op.gqa_ratio
        last = (self.position + self.count - 1) // PAGE_SIZE
        first = index(0) if op.window is None else tirx.max(self.position - op.window, index(0)) // PAGE_SIZE
        for number in range(self.shared.pages):
            page = page_number(self.args, self.token, tirx.max(first, tirx.min(origin // PAGE_SIZE + number, last)))
            with self.thread.strided(int(self.shared.kv.shape[1]) * size // lanes) as i:
                kind = i // (size // lanes)
                offset = i % (size // lanes) * lanes
                cached = load(self.args[op.cache], page, key_head, kind, offset, lanes=lanes)
                store(self.shared.kv, number, kind, offset, value=cached)

    def _visible(self, origin: Expr, row: Expr) -> tuple[Expr, Expr]:
        """Return the range of the tile's keys that a token sees. The others may hold anything, even NaNs."""
        own = self.position + row - origin
        start = index(0) if self.op.window is None else tirx.max(own - self.op.window, index(0))
        return let(start), let(tirx.min(own + 1, index(self.shared.keys)))

    def _score(self, origin: Expr) -> None:
        """Fill `scores` with each query's product with each key of the tile, or `MASKED` where it is not visible."""
        with self.thread.strided(self.count * self.shared.keys) as i:
            row = i // self.shared.keys
            key = i % self.shared.keys
            start, stop = self._visible(origin, row)
            for head in range(self.heads):
                store(self.shared.scores, row, key, head, value=splat(MASKED, 1))
            with when(tirx.all(start <= key, key < stop)):
                sums = [Variable(splat(0.0, 1)) for _ in range(self.heads)]
                with loop(attended_dim(self.op.cache)) as feature:
                    cached = self._cached(KEYS, key, feature)
                    for head, total in enumerate(sums):
                        total.set(cached * load(self.shared.queries, row, feature, head) + total.get())
                scale = self._scale(KEYS, key)
                for head, total in enumerate(sums):
                    score = total.get() * scale
                    if cap := self.op.softcap:
                        score = tanh(score / splat(cap, 1)) * splat(cap, 1)
                    store(self.shared.scores, row, key, head, value=score)

    def _exponentiate(self) -> None:
        """Turn the tile's scores into weights and update the softmax states, with a warp for each row."""
        thread = self.thread
        warps = THREADS // WARP_SIZE
        with loop(ceil_div(self.count * self.heads - thread.warp, warps)) as turn:
            number = let(turn * warps + thread.warp)
            row = number // self.heads
            head = number % self.heads
            keys = [thread.lane + start for start in range(0, self.shared.keys, WARP_SIZE)]
            scores = [Variable(splat(MASKED, 1)) for _ in keys]
            old_max, old_sum = (let(load(self.shared.softmax, part, number)) for part in (MAX, SUM))
            highest = old_max
            total = Variable(splat(0.0, 1))
            for key, score in zip(keys, scores, strict=True):
                with when(key < self.shared.keys):
                    score.set(load(self.shared.scores, row, key, head))
                highest = tirx.max(highest, score.get())
            max_score = thread.warp_reduce(tirx.max, highest)
            for key, score in zip(keys, scores, strict=True):
                with when(score.get() != splat(MASKED, 1)):
                    weight = let(tirx.exp(score.get() - max_score))
                    total.set(total.get() + weight)
                    store(self.shared.scores, row, key, head, value=weight * self._scale(VALUES, key))
            rescale = let(tirx.exp(old_max - max_score))
            added = thread.warp_reduce(tirx.Add, total.get())
            with when(thread.lane == 0):
                for part, value in ((MAX, max_score), (SUM, old_sum * rescale + added), (RESCALE, rescale)):
                    store(self.shared.softmax, part, number, value=value)

    def _add_values(self, origin: Expr, row: Expr, feature: Expr, sums: list[Variable]) -> None:
        """Rescale one output feature's sums to the new maximum, and add the tile's weighted values to them."""
        for head, total in enumerate(sums):
            total.set(total.get() * load(self.shared.softmax, RESCALE, row * self.heads + head))
        start, stop = self._visible(origin, row)
        with loop(stop - start) as i:
            cached = self._cached(VALUES, start + i, feature)
            for head, total in enumerate(sums):
                total.set(cached * load(self.shared.scores, row, start + i, head) + total.get())

    def _part(self, kind: int, key: Expr) -> kv_cache.Part:
        return lambda offset: load(self.shared.kv, key // PAGE_SIZE, kind, offset)

    def _cached(self, kind: int, key: Expr, feature: Expr) -> Expr:
        kind = KEYS if self.op.cache.latent else kind
        return kv_cache.cached_feature(self.op.cache, self._part(kind, key), kind, key % PAGE_SIZE, feature)

    def _scale(self, kind: int, key: Expr) -> Expr:
        """Return what `_cached` must be multiplied by for a key or value in the tile."""
        if self.op.cache.dtype != "int8":
            return splat(1.0, 1)
        kind = KEYS if self.op.cache.latent else kind
        return let(
            bitcast("float32", kv_cache.cached_scales(self.op.cache, self._part(kind, key), kind, key % PAGE_SIZE))
        )


def _merge_splits(op: ops.Attend, args: Arguments, vendor: Vendor, splits: Expr) -> None:
    """Merge each token's splits. One that saw no key has a sum of zero and the lowest maximum, so adds nothing."""
    head_dim = op.cache.head_dim
    dim = attended_dim(op.cache)
    partials: Buffer = args.scratch[0]
    with launch(vendor, [args.tokens, op.query.width // head_dim], WARP_SIZE) as thread:
        token, head = thread.block
        features = kv_cache.head_features(op.cache, thread)
        max_score = Variable(splat(MASKED, 1))
        weighted = [Variable(splat(0.0, 1)) for _ in features]
        total = Variable(splat(0.0, 1))
        with loop(splits) as split:
            max_score.set(tirx.max(max_score.get(), load(partials, token * splits + split, head, dim + MAX)))
        with loop(splits) as split:
            slot = token * splits + split
            weight = let(tirx.exp(load(partials, slot, head, dim + MAX) - max_score.get()))
            for feature, own in zip(features, weighted, strict=True):
                own.set(weight * load(partials, slot, head, tirx.min(feature, index(dim - 1))) + own.get())
            total.set(weight * load(partials, slot, head, dim + SUM) + total.get())
        if op.sinks:
            total.set(total.get() + tirx.exp(load(args[op.sinks], head) - max_score.get()))
        result = kv_cache.rotated(op.cache, thread, [own.get() / total.get() for own in weighted])
        for feature, value in zip(features, result, strict=True):
            with when(feature < head_dim):
                store(args[op.outputs[0]], token, head * head_dim + feature, value=value)
