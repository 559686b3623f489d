"""The portable CPU kernels as a self-test is recorded with them: quick to build, since each runs on only a few tokens.

Wide vectors, the smallest tiles and a dot product that stays a loop leave little code, and change no result.
"""

from dataclasses import dataclass, replace

import tvm

from precast.targets.codegen.tir import Expr, Variable, cast, lanes_of, let, loop, splat
from precast.targets.cpu.isa import PORTABLE, PortableDot, Tile
from precast.targets.cpu.separate import SeparateKernels
from precast.targets.cpu.target import CpuTarget


@dataclass(frozen=True)
class LoopedDot(PortableDot):
    """A dot product of signed bytes, as a loop over a lane's four."""

    def add(self, total: Expr, weights: Expr, inputs: Expr) -> Expr:
        lanes = lanes_of(weights)
        words = let(weights), let(inputs)
        running = Variable(total)
        with loop(4) as which:
            shift = splat(8 * cast("int32", which), lanes)
            weight, value = ((word << shift) >> splat(24, lanes, "int32") for word in words)
            running.set(running.get() + weight * value)
        return let(running.get())


class ReferenceKernels(SeparateKernels):
    """Builds `REFERENCE` at a level of optimization that does not unroll the dot product again."""

    @property
    def llvm_target(self) -> tvm.target.Target:
        return tvm.target.Target({**super().llvm_target.export(), "opt-level": 2})


REFERENCE = CpuTarget(
    replace(
        PORTABLE,
        lanes=16,
        dots=dict.fromkeys(PORTABLE.dots, LoopedDot()),
        tiles=dict.fromkeys(PORTABLE.tiles, Tile(1, 1)),
    )
)
