"""The flags that spread plans over several processes."""

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from precast.runtime.engine_client import MAX_THREADS, EngineOptions
from precast.runtime.errors import OptionError
from precast.runtime.executor.placement import split_layers
from precast.runtime.params import check_number
from precast.runtime.plan.folder import Plan

RAY_VERSION = "2.61.0"  # of the series that the extra allows
MAX_REPLICAS = 1024


@dataclass(frozen=True)
class ClusterOptions:
    """How many copies of the models to run, over how many processes each, and on which Ray cluster, or else here."""

    min_replicas: int = 1
    max_replicas: int = 1
    stages: int = 1
    address: str | None = None

    @classmethod
    def of(cls, replicas: str | None, stages: int | None, address: str | None) -> "ClusterOptions":
        """Read the flags, or raise if they are wrong or Ray is missing."""
        found = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", "1" if replicas is None else replicas.strip())
        least, most = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 1 <= least <= most <= MAX_REPLICAS:
            raise OptionError(
                f"--replicas takes a number from 1 to {MAX_REPLICAS:,}, or a range such as 1:8, not {replicas!r}.",
                field="replicas",
            )
        if stages is not None:
            check_number("--stages", stages, Integral, 1)
        if address is not None and not re.fullmatch(r"auto|[^/\s]+:[0-9]{1,5}", address):
            raise OptionError(
                f"--ray-address takes auto or the head's HOST:PORT, not {address!r}. Run Precast on one of the nodes.",
                field="ray_address",
            )
        if not all(map(importlib.util.find_spec, ("ray", "fastapi"))):  # the second comes with Ray Serve
            raise OptionError(
                "--replicas, --stages and --ray-address need Ray. Run `pip install '.[ray]'` in Precast's folder, "
                f"or `pip install 'ray[serve]=={RAY_VERSION}'` beside a package."
            )
        return cls(least, most, stages or 1, address)

    def check(self, engine: EngineOptions, plans: Sequence[Plan]) -> None:
        """Raise for what would otherwise be found only once the replicas had started."""
        if engine.threads is not None:
            check_number("threads", engine.threads, Integral, 1, MAX_THREADS)
        if self.stages > 1 and engine.gpu_layers is not None:
            raise OptionError("--stages and --gpu-layers exclude each other. Leave one out.", field="gpu_layers")
        if self.stages > 1:
            for plan in [plan for plan in plans if plan.manifest.task == "generate"] or plans:
                plan.require_task("generate")
                split_layers(plan, self.stages)
