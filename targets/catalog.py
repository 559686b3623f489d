"""The targets' names and needs. It imports no TVM, so that finding a plan fresh takes no time."""

import platform
from collections.abc import Sequence

from precast.runtime.errors import OptionError
from precast.runtime.system.hardware import Needs

_HOST = platform.machine()
_AVX2 = ("avx2", "fma", "f16c", "bmi1", "bmi2", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

NEEDS = {
    **{f"cuda-sm{number}": Needs(_HOST, (), f"sm_{number}") for number in (120, 100, 90, 89, 80)},
    **{f"rocm-{gpu}": Needs(_HOST, (), gpu) for gpu in ("gfx942", "gfx90a", "gfx1100")},
    "cpu-avx512vnni": Needs("x86_64", (*_AVX512, "avx512_vnni")),
    "cpu-avx512": Needs("x86_64", _AVX512),
    "cpu-avx2": Needs("x86_64", _AVX2),
    "cpu-arm64": Needs("aarch64", ("asimd", "asimddp")),
    "cpu-portable": Needs(_HOST, ()),
}
"""What each target needs of a machine, with the fastest target first."""


def resolve_targets(names: Sequence[str]) -> list[str]:
    """Return the targets' full names, once each and fastest first.

    `cpu`, which is also the default, stands for the best target for this machine's CPU.
    """
    requested = {names} if isinstance(names, str) else set(names or ["cpu"])
    if unknown := sorted(requested - {"cpu", *NEEDS}):
        raise OptionError(f"There is no target '{unknown[0]}'. Choose from cpu, {', '.join(NEEDS)}.", field="target")
    if "cpu" in requested:
        requested.add(next(name for name, needs in NEEDS.items() if not needs.gpu and needs.unmet() is None))
    return [name for name in NEEDS if name in requested]
