"""Cut a matmul into tasks, to suit the step's tokens and the pool's threads. The cut never changes a result.

A strip is half a panel: the 16 outputs whose codes fill a cache line.

    few tokens    bound by memory, which serves a thread a fifth faster in two long streams than in one. So each
                  thread gets a run of panels, and a task is one panel from each half of that run
    many tokens   a task is a panel and a block of tokens, whose running sums stay in the first-level cache
    many threads  a task is one strip, once there are too few panels to go round
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from precast.targets.codegen.tir import Expr, index, opaque, when
from precast.targets.cpu.vector import parallel, pool_threads
from precast.targets.layout.panels import PANEL, count_panels

STRIP = PANEL // 2
MAX_STRIPS = 4
BLOCK_TOKENS = 64
FEW_TOKENS = 12
TASKS_A_THREAD = 4  # with fewer, one task more or less is too large a share
WHOLE_TILES = 8  # every instruction set's tile of tokens divides this


@dataclass(frozen=True)
class Part:
    """What one task multiplies: up to `BLOCK_TOKENS` tokens by one strip, one panel, or two panels `gap` apart."""

    first_token: Expr
    tokens: Expr
    first_strip: Expr
    strips: Expr
    gap: Expr  # in panels

    def panel(self, strip: Expr) -> Expr:
        """Which of the matrix's panels holds the part's strip number `strip`."""
        return self.first_strip // 2 + strip // 2 * self.gap

    def column(self, strip: Expr) -> Expr:
        """Where that strip starts in its panel."""
        return (self.first_strip + strip) % 2 * STRIP


def parts(widths: Sequence[int], tokens: Expr, *, whole_panels: bool) -> Iterator[tuple[int, Part]]:
    """A parallel loop over several outputs. Its body is written once for each, and is given that output's number."""
    threads, panels = pool_threads(), [count_panels(width) for width in widths]
    blocks = opaque(tirx.ceildiv(tokens, BLOCK_TOKENS))
    block_tokens = opaque(tirx.ceildiv(tokens, blocks * WHOLE_TILES) * WHOLE_TILES)
    plenty = opaque(blocks * sum(panels) >= threads * TASKS_A_THREAD)
    paired = opaque(tirx.all(plenty, tokens <= FEW_TOKENS))
    unit = index(2) if whole_panels else opaque(tirx.Select(plenty, index(2), index(1)))  # in strips
    runs, streams = opaque(tirx.Select(paired, threads, index(1))), opaque(tirx.Select(paired, index(2), index(1)))
    units = [opaque(2 * count // unit) for count in panels]
    counts = [opaque(tirx.ceildiv(count, runs * streams)) for count in units]  # of the tasks in one run
    per_run = opaque(sum(counts))
    with parallel(blocks * runs * per_run) as task:
        first_token, run = opaque(task // per_run // runs * block_tokens), opaque(task // per_run % runs)
        part_tokens, within = opaque(tirx.min(block_tokens, tokens - first_token)), opaque(task % per_run)
        for number, (total, count) in enumerate(zip(units, counts, strict=True)):
            first, end = opaque(run * total // runs + within), opaque((run + 1) * total // runs)
            with when(tirx.all(within >= 0, within < count, first < end)):
                strips = opaque(tirx.Select(first + count < end, index(MAX_STRIPS), unit))
                yield number, Part(first_token, part_tokens, opaque(first * unit), strips, count)
            within = opaque(within - count)
