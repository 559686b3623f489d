"""The targets that can be built."""

from collections.abc import Sequence

from precast.targets.catalog import resolve_targets
from precast.targets.cpu.isa import INSTRUCTION_SETS
from precast.targets.cpu.target import CpuTarget
from precast.targets.cuda.target import CUDA_TARGETS
from precast.targets.interface import Target
from precast.targets.rocm.target import ROCM_TARGETS

_ALL: list[Target] = [*CUDA_TARGETS, *ROCM_TARGETS, *map(CpuTarget, INSTRUCTION_SETS)]
TARGETS = {target.name: target for target in _ALL}
LAYOUTS = {(target.layout.name, target.layout.version): target.layout for target in _ALL}


def find_targets(names: Sequence[str]) -> list[Target]:
    """Return the targets of these names, fastest first, after checking that each has its toolchain."""
    found = [TARGETS[name] for name in resolve_targets(names)]
    for target in found:
        target.check_toolchain()
    return found
