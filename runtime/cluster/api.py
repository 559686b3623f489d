"""What the commands call: a fleet, for as long as a block lasts."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from precast.runtime.cluster.fleet import Fleet
from precast.runtime.cluster.options import ClusterOptions
from precast.runtime.cluster.start import running_ray
from precast.runtime.engine_client import EngineOptions
from precast.runtime.plan.folder import Plan


@contextmanager
def open_fleet(
    paths: Iterable[str | os.PathLike[str]],
    cluster: ClusterOptions,
    engine: EngineOptions,
    name: str,
    memory_mib: float | None = None,
) -> Iterator[Fleet]:
    """Start replicas that suit some plans. `name` tells them from those of this machine's other commands."""
    plans = list(map(Plan, paths))
    cluster.check(engine, plans)
    with running_ray(cluster.address):
        from precast.runtime.cluster.connect import choose_shape, deployed

        with deployed(choose_shape(plans, cluster, engine, memory_mib), name) as fleet:
            yield fleet
