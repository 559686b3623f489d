"""Paged causal attention on a GPU, in three launches: prepare, attend, and merge.

    query, output   [tokens, heads * head_dim]
    queries         [token, head, feature] float16, with RoPE applied and in the basis of the cache
    partials        [row, head, features + 2]: the weighted values, the maximum score, and the weights' sum

The first launch stores keys, values and `queries`, and its first block cuts the step into items (`attention_work.py`).
In the second, a block takes items in turn for query heads that share a KV head (`flash.py`). The third merges each
token's partial results. The grids depend only on the number of tokens, so a step can be replayed as a graph.
"""

from dataclasses import replace

from tvm import tirx

from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Variable,
    cast,
    index,
    let,
    load,
    loop,
    opaque,
    splat,
    store,
    when,
)
from precast.targets.gpu import kv_cache
from precast.targets.gpu.attention_tiles import WAVES, AttentionTile, choose_tile
from precast.targets.gpu.attention_work import FIRST_PARTIAL, SPLITS, Work
from precast.targets.gpu.device import WARP_SIZE, Vendor, launch
from precast.targets.gpu.flash import HEADROOM, LEAST, LOG2_E, MAX, SUM, Flash
from precast.targets.gpu.pipeline import CHUNK_WORDS
from precast.targets.gpu.rowwise import THREADS
from precast.targets.gpu.tiles import Tiles
from precast.targets.layout.kv_pages import padded_dim
from precast.targets.layout.tiling import ceil_div

BLOCKS_PER_EXTRA_ITEM = 4  # bounds the grid, most of whose blocks would find no item in a long prompt's step


def _count_heads(op: ops.Attend) -> int:
    return op.query.width // op.cache.head_dim


def _extra_items(op: ops.Attend, tile: AttentionTile, tiles: Tiles, max_tokens: int) -> int:
    """Return how many items a step's work is split into. Their partial results take up to `max_tokens` more rows."""
    return max(min(ceil_div(2 * tiles.blocks * tile.heads, _count_heads(op)), max_tokens // tile.span), 1)


def scratch(op: ops.Attend, vendor: Vendor, tiles: Tiles, max_tokens: int) -> list[TensorType]:
    """Return the types of `queries`, of `partials` and of the tables of work."""
    tile = choose_tile(op, vendor, tiles)
    extra = _extra_items(op, tile, tiles, max_tokens)
    return [
        TensorType((max_tokens, _count_heads(op), tile.dim), "float16"),
        TensorType((max_tokens + extra * tile.span, _count_heads(op), tile.dim + 2), "float32"),
        *Work.types(max_tokens, extra),
    ]


def attend(op: ops.Attend, args: Arguments, vendor: Vendor, tiles: Tiles, max_tokens: int) -> None:
    """Write the three launches of the attention kernel."""
    tile = choose_tile(op, vendor, tiles)
    queries, partials, *tables = args.scratch
    work = Work(tile.span, _extra_items(op, tile, tiles, max_tokens), tiles.attention_split_pages, *tables)
    _prepare(op, args, vendor, queries, work)
    blocks = opaque(tirx.min(args.tokens + work.extra, index(BLOCKS_PER_EXTRA_ITEM * work.extra)))
    with launch(vendor, [_count_heads(op) // tile.heads, blocks], WAVES * vendor.fragments.lanes) as thread:
        shared = vendor.allocate_shared(tile.chunks * CHUNK_WORDS)
        count = work.count()
        first, stride = cast("int32", thread.block[1]), cast("int32", blocks)
        with loop(tirx.truncdiv(count - first + stride - 1, stride)) as turn:
            item = work.item(count - 1 - first - cast("int32", turn) * stride)  # a prompt's longest come first
            Flash(op, args, thread, tile, item, thread.block[0] * tile.heads).run(shared, queries, partials)
    _merge(op, args, vendor, partials, work)


def _prepare(op: ops.Attend, args: Arguments, vendor: Vendor, queries: Buffer, work: Work) -> None:
    """Write the launch whose first block plans the work, and whose others have a warp for each head of each token."""
    heads = _count_heads(op)
    tasks = heads + (op.cache.heads if op.key else 0)
    warps = THREADS // WARP_SIZE
    with launch(vendor, [1 + ceil_div(args.tokens * tasks, warps)], THREADS) as thread:
        with when(thread.block[0] == 0):
            work.plan(op.window, args, thread)
        task = (thread.block[0] - 1) * warps + thread.warp
        with when(tirx.all(thread.block[0] > 0, task < args.tokens * tasks)):
            token, head = opaque(task // tasks), opaque(task % tasks)
            with when(head < heads):
                query = kv_cache.read_head(op, args, thread, op.query, op.query_rotary, head, token)
                for feature, value in zip(kv_cache.head_features(op.cache, thread), query, strict=True):
                    with when(feature < padded_dim(op.cache)):
                        store(queries, token, head, feature, value=cast("float16", value))
            if op.key and op.value:
                with when(head >= heads):
                    kv_cache.store_kv(op, op.key, op.value, args, replace(thread, block=[token, head - heads]))


def _merge(op: ops.Attend, args: Arguments, vendor: Vendor, partials: Buffer, work: Work) -> None:
    """Merge each token's partial results. One that saw no key has a sum of zero, and so adds nothing."""
    head_dim = op.cache.head_dim
    dim = padded_dim(op.cache)
    with launch(vendor, [args.tokens, _count_heads(op)], WARP_SIZE) as thread:
        token, head = thread.block
        first, splits = (let(index(load(work.places, token, field))) for field in (FIRST_PARTIAL, SPLITS))
        features = kv_cache.head_features(op.cache, thread)
        highest = Variable(splat(LEAST, 1))
        with thread.strided(splits) as split:
            highest.set(tirx.max(highest.get(), load(partials, first + split, head, dim + MAX)))
        maximum = opaque(thread.warp_reduce(tirx.max, highest.get()))
        weighted = [Variable(splat(0.0, 1)) for _ in features]
        total = Variable(splat(0.0, 1))
        with loop(splits) as split:
            weight = let(vendor.exp2(load(partials, first + split, head, dim + MAX) - maximum))
            for feature, own in zip(features, weighted, strict=True):
                own.set(weight * load(partials, first + split, head, tirx.min(feature, index(dim - 1))) + own.get())
            total.set(weight * load(partials, first + split, head, dim + SUM) + total.get())
        if op.sinks:
            gap = opaque(load(args[op.sinks], head) * splat(LOG2_E, 1) - maximum)
            total.set(total.get() + vendor.exp2(gap + splat(HEADROOM, 1)))
        result = kv_cache.rotated(op.cache, thread, [own.get() / total.get() for own in weighted])
        for feature, value in zip(features, result, strict=True):
            with when(feature < head_dim):
                store(args[op.outputs[0]], token, head * head_dim + feature, value=value)
