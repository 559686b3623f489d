"""Divide a server's memory among its models.

A model's part depends on the plans and never on which are loaded, so it takes the same requests whenever it is loaded.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from precast.runtime.engine_client import EngineOptions
from precast.runtime.lora.adapter import read_adapters
from precast.runtime.plan.cache_costs import CPU_CACHE_SHARE, GPU_CACHE_SHARE, CacheCosts, default_cache_tokens
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.memory_needs import PROCESS_BYTES, memory_needs
from precast.runtime.system import hardware

CPU = "cpu"
GPU = "gpu"
MIN_CACHE_TOKENS = 4096  # rather than give a model fewer, others are unloaded


@dataclass(frozen=True)
class Demand:
    """The bytes that a model takes on its device, apart from its cache, and the range for that."""

    device: str
    fixed: int
    least_cache: int
    most_cache: int
    can_split: bool = False  # the layers that the GPU has no room for can run on the CPU

    @classmethod
    def of(cls, plan: Plan, options: EngineOptions) -> "Demand":
        """Count a plan with its adapters and its draft model."""
        manifest = plan.manifest
        target = plan.choose_target(options.device)
        cpu = next((x for x in manifest.targets if not x.needs.gpu and not x.needs.unmet()), None)
        target = cpu if cpu and target.needs.gpu and options.gpu_layers == 0 else target
        loaded = [(manifest, target)]
        if options.draft:
            draft = Plan.of(options.draft)
            loaded.append((draft.manifest, draft.choose_target(options.device)))
        needs = [memory_needs(own, built, 1, built.limits.max_sequences) for own, built in loaded]
        fixed = sum(x.weights + x.working for x in needs)
        if options.lora:
            fixed += sum(adapter.nbytes for adapter in read_adapters(options.lora).values())
        fixed -= PROCESS_BYTES * sum(not built.needs.gpu for _, built in loaded)
        draft_page_bytes = sum(own.layouts[built.layout].page_bytes for own, built in loaded[1:])
        costs = CacheCosts.of(manifest, target)

        def cache(tokens: int, sequences: int) -> int:
            pages = -(-(options.kv_cache_tokens or tokens) // manifest.page_size)
            return costs.nbytes(pages, sequences) + pages * draft_page_bytes

        least = cache(min(MIN_CACHE_TOKENS, options.max_context or manifest.max_context), 1)
        most = cache(default_cache_tokens(manifest, target), target.limits.max_sequences)
        return cls(
            GPU if target.needs.gpu else CPU, fixed, least, most, bool(target.needs.gpu and target.calls and cpu)
        )


class Budget:
    """The memory for models on each device: `memory_mib`, or else what was free before any was loaded.

    A replica that has a `node_share` of its machine's cores takes that share for its caches. Weights are mapped once.
    """

    def __init__(self, memory_mib: float | None, node_share: float = 1) -> None:
        self.is_whole = memory_mib is None and node_share == 1
        self._node_share = node_share
        self.given = None if memory_mib is None else int(memory_mib * 2**20)
        self._totals = {CPU: hardware.available_memory()}

    def total(self, device: str) -> int:
        """Return a device's budget in bytes."""
        return self._totals[device] if self.given is None else min(self.given, self._totals[device])

    def measure(self, gpu: str | None) -> None:
        """Find out the free memory of a target's GPU, the first time that a plan needs one."""
        if gpu and GPU not in self._totals:
            from precast.runtime.executor.gpu.device import Device

            with closing(Device(gpu)) as device:
                self._totals[GPU] = device.free_memory()

    def cache_bytes(self, own: Demand, others: Sequence[Demand]) -> int:
        """Return a model's room for its cache: an even part of what all the weights leave, within its own range."""
        total = self.total(own.device)
        sharing = [own, *(x for x in others if x.device == own.device and x.fixed + x.least_cache <= total)]
        default_share = GPU_CACHE_SHARE if own.device == GPU else CPU_CACHE_SHARE * self._node_share
        share = 1 if total == self.given else default_share
        room = int(share * (total - sum(x.fixed for x in sharing)))
        spare = max(room - sum(x.least_cache for x in sharing), 0)
        growing = sum(x.most_cache > x.least_cache for x in sharing)
        return min(own.least_cache + spare // max(growing, 1), own.most_cache)
