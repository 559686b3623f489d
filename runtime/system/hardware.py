"""Find out what this machine has: instruction sets, CPUs and memory, as limited by its container."""

import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from precast.runtime.system.gpus import gpu_unmet

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


class Needs(msgspec.Struct, frozen=True):
    """What a target's kernels require of a machine."""

    architecture: str
    cpu_features: tuple[str, ...]  # as Linux names them
    gpu: str | None = None  # such as sm_90 or gfx942
    os: str = sys.platform

    @property
    def is_self_tested(self) -> bool:
        """Whether a plan proves its kernels each time that they are loaded, as few build machines can run them."""
        return self.gpu is not None or "asimd" in self.cpu_features

    def unmet(self) -> str | None:
        """Return what this machine lacks, in words, or None if it can run the kernels."""
        if self.os != sys.platform:
            return f"needs {self.os}, and this machine runs {sys.platform}"
        if self.architecture != platform.machine():
            return f"needs an {self.architecture} CPU, and this one is {platform.machine()}"
        present = cpu_features()
        if missing := [feature for feature in self.cpu_features if feature not in present]:
            return f"needs {', '.join(missing)}, which this CPU lacks"
        return gpu_unmet(self.gpu) if self.gpu else None


def cpu_features() -> set[str]:
    """Return the instruction set extensions that the CPU and the kernel both support."""
    return set((_field(PROC / "cpuinfo", "flags") or _field(PROC / "cpuinfo", "Features") or "").split())


def cpu_name() -> str:
    """Return the CPU's model name, or its architecture if Linux gives none."""
    return _field(PROC / "cpuinfo", "model name") or platform.machine()


def usable_cpus() -> int:
    """Return the physical cores in this process's affinity mask, or its container's CPU quota if that is smaller."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    count = len({_read(Path(topology.format(cpu))) or str(cpu) for cpu in os.sched_getaffinity(0)})
    for group in _control_groups("cpu"):
        limit = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = limit.partition(" ")
        if quota.isdigit() and period.isdigit():
            count = min(count, int(quota) // int(period))
    return max(count, 1)


def available_memory() -> int:
    """Return the bytes that this process could use without swapping or passing its container's limit."""
    available = int((_field(PROC / "meminfo", "MemAvailable") or "0").split()[0]) * 1024
    for group in _control_groups("memory"):
        if (limit := _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).isdigit():
            available = min(available, int(limit))
    return available


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup folder and those above it, in version 2 or version 1 of the hierarchy."""
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (relative, *relative.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _field(path: Path, name: str) -> str | None:
    with path.open() as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return None
