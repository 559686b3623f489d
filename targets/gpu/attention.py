"""Paged causal attention, in three launches: store keys and values, attend, and join the splits.

A block takes a few consecutive tokens of one sequence and the query heads that share a key head, and walks tiles of
pages through shared memory with an online softmax. A step of few tokens would leave the GPU idle, so each sequence's
tiles are split among several blocks. The grid depends only on the number of tokens, so a step can be replayed.
"""

from tvm import tirx

from precast.runtime.errors import ModelError
from precast.runtime.plan.manifest import PAGE_SIZE, TensorType
from precast.targets import ops
from precast.targets.codegen.tir import (
    SMALLEST_PEAK,
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
    cast,
    index,
    let,
    load,
    loop,
    magnitude_bits,
    page_number,
    splat,
    store,
    when,
)
from precast.targets.gpu.device import TEAM, Thread, Vendor, launch, tanh
from precast.targets.gpu.rowwise import head_feature
from precast.targets.layout.panels import KEYS, VALUES, PanelLayout, cached_offset, largest_divisor, scale_offset

THREADS = 128
MAX_SPLITS = 32
MAX_HEADS, MAX_ROWS = 8, 32  # to a block, where a row is one head of one token
QUERY_FLOATS, TILE_BYTES = 2048, 34 << 10  # of the 48 KiB of shared memory
MASKED = -1e30
PEAK, TOTAL, SHRINK = range(3)


def scratch(op: ops.Attend, max_tokens: int) -> list[TensorType]:
    """For each token, split and head: the weighted values, then the peak and the total of the softmax."""
    return [TensorType((max_tokens, op.query.width // op.cache.head_dim, op.cache.head_dim + 2), "float32")]


def attend(op: ops.Attend, args: Arguments, vendor: Vendor, max_tokens: int) -> None:
    """Write the three launches."""
    head_dim = op.cache.head_dim
    heads = largest_divisor(op.query.width // op.key.width, min(MAX_HEADS, QUERY_FLOATS // head_dim))
    splits = let(tirx.min(index(MAX_SPLITS), max_tokens // tirx.max(args.tokens, index(1))))
    _append(op, args, vendor)
    with launch(vendor, [args.tokens, op.query.width // head_dim // heads, splits], THREADS) as thread:
        _Block(op, args, thread, heads, splits).run()
    _join(op, args, vendor, splits)


def _append(op: ops.Attend, args: Arguments, vendor: Vendor) -> None:
    cache, head_dim = args[op.cache], op.cache.head_dim
    with launch(vendor, [args.tokens, op.cache.heads], TEAM) as thread:
        token, head = thread.block
        position = let(index(load(args[ops.POSITIONS], token)))
        page, slot = page_number(args, token, position // PAGE_SIZE), position % PAGE_SIZE
        for kind, rows, rotary in ((KEYS, op.key, op.key_rotary), (VALUES, op.value, None)):
            scale = None
            if op.cache.dtype == "int8":
                largest = Variable(splat(0, 1, "int32"))
                with thread.share_of(head_dim) as i:
                    value = head_feature(args[rows], token, head * head_dim, i, rotary, args)
                    largest.set(tirx.max(largest.get(), magnitude_bits(value)))
                peak = bitcast("float32", thread.across_team(tirx.max, largest.get()))
                scale = let((peak + splat(SMALLEST_PEAK, 1)) / splat(127.0, 1))
                with when(thread.lane < 4):
                    byte = cast("int8", bitcast("int32", scale) >> cast("int32", 8 * thread.lane))
                    store(cache, page, head, kind, scale_offset(op.cache, slot) + thread.lane, value=byte)
            with thread.share_of(head_dim) as i:
                value = head_feature(args[rows], token, head * head_dim, i, rotary, args)
                value = value if scale is None else cast("int32", tirx.nearbyint(value / scale))
                store(
                    cache, page, head, kind, cached_offset(op.cache, kind, slot, i), value=cast(op.cache.dtype, value)
                )


class _Block:
    """There is a block for every token, but only the first token of each run of `span` does anything."""

    def __init__(self, op: ops.Attend, args: Arguments, thread: Thread, heads: int, splits: Expr) -> None:
        self.op, self.args, self.thread, self.heads, self.splits = op, args, thread, heads, splits
        self.token, self.first_head = thread.block[0], let(thread.block[1] * heads)
        self.head_dim, page = op.cache.head_dim, PanelLayout().page(op.cache)
        fitting = TILE_BYTES // (page.nbytes // op.cache.heads)
        if not fitting:
            raise ModelError(f"Heads of {self.head_dim} features do not fit a GPU's shared memory. Use a CPU target.")
        self.pages = largest_divisor(4, fitting)
        self.keys = self.pages * PAGE_SIZE
        self.span = largest_divisor(8, min(QUERY_FLOATS // self.head_dim, MAX_ROWS) // heads)
        self.tile = allocate((self.pages, *page.shape[1:]), page.dtype, "shared")
        self.queries = allocate((self.span, self.head_dim, heads), "float32", "shared")
        self.scores = allocate((self.span, self.keys, heads), "float32", "shared")  # and then their weights
        self.softmax = allocate((3, self.span * heads), "float32", "shared")

    def run(self) -> None:
        args, op, token = self.args, self.op, self.token
        starts = args[ops.TABLE_STARTS]
        self.position = let(index(load(args[ops.POSITIONS], token)))
        follows = tirx.all(token > 0, load(starts, tirx.max(token - 1, index(0))) == load(starts, token))
        with when(tirx.any(self.position % self.span == 0, tirx.Not(follows))):
            count = Variable(index(1))
            room = tirx.min(self.span - self.position % self.span, args.tokens - token)
            with loop(room - 1) as i, when(load(starts, token + i + 1) == load(starts, token)):
                count.set(count.get() + 1)
            self.count = let(count.get())
            earliest = index(0) if op.window is None else tirx.max(self.position - op.window, index(0))
            end = let(tirx.ceildiv(self.position + self.count, self.keys))
            share = let(tirx.ceildiv(end - earliest // self.keys, self.splits))
            first = let(earliest // self.keys + self.thread.block[2] * share)
            self._walk(first, let(tirx.min(share, end - first)))

    def _walk(self, first_tile: Expr, tiles: Expr) -> None:
        thread, heads, barrier = self.thread, range(self.heads), self.thread.vendor.barrier
        places = [let(turn * THREADS + thread.number) for turn in range(-(-self.span * self.head_dim // THREADS))]
        owned = [
            (place // self.head_dim, place % self.head_dim, [Variable(splat(0.0, 1)) for _ in heads])
            for place in places
        ]
        self._start()
        with loop(tiles) as i:
            origin = let((first_tile + i) * self.keys)
            self._load(origin)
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
                slot, (partials,) = (self.token + row) * self.splits + thread.block[2], self.args.scratch
                for head, total in enumerate(sums):
                    store(partials, slot, self.first_head + head, feature, value=total.get())
                    with when(feature < 2):
                        state = load(self.softmax, feature, row * self.heads + head)  # PEAK and TOTAL
                        store(partials, slot, self.first_head + head, self.head_dim + feature, value=state)

    def _start(self) -> None:
        op, head_dim = self.op, self.head_dim
        with self.thread.share_of(self.count * self.heads * head_dim) as i:
            row, head, feature = i // (self.heads * head_dim), i // head_dim % self.heads, i % head_dim
            start = (self.first_head + head) * head_dim
            value = head_feature(self.args[op.query], self.token + row, start, feature, op.query_rotary, self.args)
            store(self.queries, row, feature, head, value=value * splat(op.scale, 1))
        with when(self.thread.number < self.span * self.heads):
            store(self.softmax, PEAK, self.thread.number, value=splat(MASKED, 1))
            store(self.softmax, TOTAL, self.thread.number, value=splat(0.0, 1))
        self.thread.vendor.barrier()

    def _load(self, origin: Expr) -> None:
        """Past the sequence's last page, that page repeats."""
        op, size = self.op, int(self.tile.shape[2])
        lanes, key_head = 16 if op.cache.dtype == "int8" else 8, self.first_head // (op.query.width // op.key.width)
        last = (self.position + self.count - 1) // PAGE_SIZE
        for number in range(self.pages):
            page = page_number(self.args, self.token, tirx.min(origin // PAGE_SIZE + number, last))
            with self.thread.share_of(2 * size // lanes) as i:
                kind, offset = i // (size // lanes), i % (size // lanes) * lanes
                store(
                    self.tile,
                    number,
                    kind,
                    offset,
                    value=load(self.args[op.cache], page, key_head, kind, offset, lanes=lanes),
                )

    def _visible(self, origin: Expr, row: Expr) -> tuple[Expr, Expr]:
        """The keys of the tile that a token sees. The others may hold anything, so they are never multiplied."""
        own = self.position + row - origin
        start = index(0) if self.op.window is None else tirx.max(own - self.op.window, index(0))
        return let(start), let(tirx.min(own + 1, index(self.keys)))

    def _score(self, origin: Expr) -> None:
        with self.thread.share_of(self.count * self.keys) as i:
            row, key = i // self.keys, i % self.keys
            start, stop = self._visible(origin, row)
            for head in range(self.heads):
                store(self.scores, row, key, head, value=splat(MASKED, 1))
            with when(tirx.all(start <= key, key < stop)):
                sums = [Variable(splat(0.0, 1)) for _ in range(self.heads)]
                with loop(self.head_dim) as feature:
                    cached = self._cached(KEYS, key, feature)
                    for head, total in enumerate(sums):
                        total.set(cached * load(self.queries, row, feature, head) + total.get())
                scale = self._scale(KEYS, key)
                for head, total in enumerate(sums):
                    score = total.get() * scale
                    if cap := self.op.softcap:
                        score = tanh(score / splat(cap, 1)) * splat(cap, 1)
                    store(self.scores, row, key, head, value=score)

    def _exponentiate(self) -> None:
        """A team to a row."""
        thread, teams = self.thread, THREADS // TEAM
        with loop(tirx.ceildiv(self.count * self.heads - thread.team, teams)) as turn:
            number = let(turn * teams + thread.team)
            row, head = number // self.heads, number % self.heads
            keys = [thread.lane + start for start in range(0, self.keys, TEAM)]
            scores = [Variable(splat(MASKED, 1)) for _ in keys]
            old_peak, old_total = (let(load(self.softmax, part, number)) for part in (PEAK, TOTAL))
            highest, total = old_peak, Variable(splat(0.0, 1))
            for key, score in zip(keys, scores, strict=True):
                with when(key < self.keys):
                    score.set(load(self.scores, row, key, head))
                highest = tirx.max(highest, score.get())
            peak = thread.across_team(tirx.max, highest)
            for key, score in zip(keys, scores, strict=True):
                with when(score.get() != splat(MASKED, 1)):
                    weight = let(tirx.exp(score.get() - peak))
                    total.set(total.get() + weight)
                    store(self.scores, row, key, head, value=weight * self._scale(VALUES, key))
            shrink, added = let(tirx.exp(old_peak - peak)), thread.across_team(tirx.Add, total.get())
            with when(thread.lane == 0):
                for part, value in ((PEAK, peak), (TOTAL, old_total * shrink + added), (SHRINK, shrink)):
                    store(self.softmax, part, number, value=value)

    def _add_values(self, origin: Expr, row: Expr, feature: Expr, sums: list[Variable]) -> None:
        for head, total in enumerate(sums):
            total.set(total.get() * load(self.softmax, SHRINK, row * self.heads + head))
        start, stop = self._visible(origin, row)
        with loop(stop - start) as i:
            cached = self._cached(VALUES, start + i, feature)
            for head, total in enumerate(sums):
                total.set(cached * load(self.scores, row, start + i, head) + total.get())

    def _cached(self, kind: int, key: Expr, feature: Expr) -> Expr:
        offset = cached_offset(self.op.cache, kind, key % PAGE_SIZE, feature)
        return let(cast("float32", load(self.tile, key // PAGE_SIZE, kind, offset)))

    def _scale(self, kind: int, key: Expr) -> Expr:
        if self.op.cache.dtype != "int8":
            return splat(1.0, 1)
        offset, bits = scale_offset(self.op.cache, key % PAGE_SIZE), splat(0, 1, "int32")
        for byte in range(4):
            bits |= (cast("int32", load(self.tile, key // PAGE_SIZE, kind, offset + byte)) & 255) << 8 * byte
        return let(bitcast("float32", bits))


def _join(op: ops.Attend, args: Arguments, vendor: Vendor, splits: Expr) -> None:
    """A split that saw no key has a total of zero and the lowest peak, so it adds nothing."""
    head_dim = op.cache.head_dim
    partials: Buffer = args.scratch[0]
    with launch(vendor, [args.tokens, op.query.width // head_dim], THREADS) as thread, thread.share_of(head_dim) as i:
        token, head = thread.block
        peak, weighted, total = Variable(splat(MASKED, 1)), Variable(splat(0.0, 1)), Variable(splat(0.0, 1))
        with loop(splits) as split:
            peak.set(tirx.max(peak.get(), load(partials, token * splits + split, head, head_dim + PEAK)))
        with loop(splits) as split:
            slot = token * splits + split
            weight = let(tirx.exp(load(partials, slot, head, head_dim + PEAK) - peak.get()))
            weighted.set(weight * load(partials, slot, head, i) + weighted.get())
            total.set(weight * load(partials, slot, head, head_dim + TOTAL) + total.get())
        store(args[op.outputs[0]], token, head * head_dim + i, value=weighted.get() / total.get())
