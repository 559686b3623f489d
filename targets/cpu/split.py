"""Cut a matmul into tasks, to suit the step's tokens and the pool's threads. The cut never changes a result.

A strip is half a panel: the 16 outputs whose codes fill a cache line.

    GEMV           It is bound by memory, which serves a thread a fifth faster in two long streams than in one. So each
                   thread gets a run of panels, and a task is one panel from each half of that run.
    GEMM           A task is a panel and a block of tokens, whose running sums stay in the first-level cache.
                   One that runs in chunks (`rotated_chunks.py`) takes two panels, as a GEMV does.
    many threads   Once there are too few panels to go round, a task is one strip. Where the matmul takes only whole
                   panels, it is a smaller block of tokens instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from precast.targets.codegen.tir import Expr, index, opaque, when
from precast.targets.cpu.vector import parallel, pool_threads
from precast.targets.layout.arrays import PANEL, count_panels
from precast.targets.layout.tiling import ceil_div

STRIP = PANEL // 2
MAX_STRIPS = 4  # in one task: two panels
BLOCK_TOKENS = 64  # in one task
LONG_BLOCK_TOKENS = 128  # the same, where unpacking the weights costs more than a second-level cache does
CHUNKED_BLOCK_TOKENS = 256  # the same, where the sums are touched only once for a chunk of weights
PANEL_ROWS = CHUNKED_BLOCK_TOKENS + 2  # of sums, from one panel's to the next: enough, and in other sets of the cache
GEMV_MAX_TOKENS = 12
TASKS_PER_THREAD = 4  # with fewer, one task more or less is too large a share
TILE_TOKENS_MULTIPLE = 8  # every instruction set's tile of tokens divides this


@dataclass(frozen=True)
class Part:
    """What one task multiplies: a block of tokens by one strip, one panel, or two panels `gap` apart."""

    first_token: Expr
    tokens: Expr
    first_strip: Expr
    strips: Expr
    gap: Expr  # in panels

    def panel(self, strip: Expr) -> Expr:
        """Return which of the matrix's panels holds the part's strip number `strip`."""
        return self.first_strip // 2 + strip // 2 * self.gap

    def column(self, strip: Expr) -> Expr:
        """Return where the part's strip number `strip` starts in its panel."""
        return (self.first_strip + strip) % 2 * STRIP


def parts(
    widths: Sequence[int], tokens: Expr, *, strip_tokens: int, pair_tokens: int, max_block: int
) -> Iterator[tuple[int, Part]]:
    """Write a parallel loop over the tasks of several outputs, and yield each output's index with the task's part.

    The caller's loop body is written once for each output, and runs only for the one that the task belongs to.
    A part is a lone strip only in a step of up to `strip_tokens` tokens, and two panels only in one of up to
    `pair_tokens`. It has at most `max_block` tokens.
    """
    threads = pool_threads()
    panels = [count_panels(width) for width in widths]
    fewest_blocks = opaque(ceil_div(tokens, max_block))
    enough_blocks = opaque(ceil_div(threads * TASKS_PER_THREAD, sum(panels)))
    enough_panels = opaque(fewest_blocks >= enough_blocks)
    by_strip = opaque(tirx.all(tirx.Not(enough_panels), tokens <= strip_tokens))
    wanted_blocks = opaque(tirx.Select(by_strip, fewest_blocks, tirx.max(fewest_blocks, enough_blocks)))
    block_tokens = opaque(ceil_div(tokens, wanted_blocks * TILE_TOKENS_MULTIPLE) * TILE_TOKENS_MULTIPLE)
    blocks = opaque(ceil_div(tokens, block_tokens))
    paired = opaque(tirx.all(enough_panels, tokens <= pair_tokens))
    unit = opaque(tirx.Select(by_strip, index(1), index(2)))  # in strips
    runs = opaque(tirx.Select(paired, ceil_div(threads, blocks), index(1)))
    streams = opaque(tirx.Select(paired, index(2), index(1)))
    units = [opaque(2 * count // unit) for count in panels]
    counts = [opaque(ceil_div(count, runs * streams)) for count in units]  # each output's tasks in one run
    per_run = opaque(sum(counts))
    with parallel(blocks * runs * per_run) as task:
        first_token = opaque(task // per_run // runs * block_tokens)
        run = opaque(task // per_run % runs)
        part_tokens = opaque(tirx.min(block_tokens, tokens - first_token))
        within = opaque(task % per_run)
        for number, (total, count) in enumerate(zip(units, counts, strict=True)):
            first = opaque(run * total // runs + within)
            end = opaque((run + 1) * total // runs)
            with when(tirx.all(within >= 0, within < count, first < end)):
                strips = opaque(tirx.Select(first + count < end, index(MAX_STRIPS), unit))
                yield number, Part(first_token, part_tokens, opaque(first * unit), strips, count)
            within = opaque(within - count)
