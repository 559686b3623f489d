"""A `Worker` as a Ray actor. It is apart from `deployment`, so that its process does not load Ray Serve."""

import ray

from precast.runtime.cluster import actors
from precast.runtime.cluster.stages import StagedHost
from precast.runtime.cluster.worker import Worker
from precast.runtime.server.budget import Budget
from precast.runtime.server.host import LocalHost


class WorkerActor(Worker):
    """Has `cpus` of Ray's CPUs, as does each of its other stages."""

    def __init__(self, cpus: int, stages: int, memory_mib: float | None) -> None:
        budget = Budget(memory_mib, actors.node_share(cpus))
        host = StagedHost(budget, stages, cpus) if stages > 1 else LocalHost(budget)
        super().__init__(host, ray.util.get_node_ip_address(), actors.default_threads(cpus))
