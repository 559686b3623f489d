"""The targets that can be built."""

from collections.abc import Sequence

from precast.runtime.errors import OptionError
from precast.targets.cpu.isa import INSTRUCTION_SETS
from precast.targets.cpu.target import CpuTarget
from precast.targets.cuda.target import CUDA_TARGETS
from precast.targets.interface import Target
from precast.targets.rocm.target import ROCM_TARGETS

_FASTEST_FIRST: list[Target] = [*CUDA_TARGETS, *ROCM_TARGETS, *map(CpuTarget, INSTRUCTION_SETS)]
TARGETS = {target.name: target for target in _FASTEST_FIRST}
LAYOUTS = {(target.layout.name, target.layout.version): target.layout for target in TARGETS.values()}


def find_targets(names: Sequence[str]) -> list[Target]:
    """The targets of these names, once each and fastest first."""
    found = [_find_target(name) for name in ([names] if isinstance(names, str) else names or ["cpu"])]
    for target in found:
        target.check_toolchain()
    return [target for target in TARGETS.values() if target in found]


def _find_target(name: str) -> Target:
    """The target of that name, where `cpu` is the fastest that this machine runs."""
    if name == "cpu":
        return next(target for target in TARGETS.values() if not target.needs.gpu and target.needs.unmet() is None)
    if name not in TARGETS:
        raise OptionError(f"There is no target '{name}'. Choose from cpu, {', '.join(TARGETS)}.", field="target")
    return TARGETS[name]
