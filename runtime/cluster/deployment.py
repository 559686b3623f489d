"""The replicas as a Ray Serve deployment, which places them, replaces those that fail, and scales them.

A Serve replica only keeps a `Worker` alive, as a named actor in its placement group, and a front calls that directly.
Serve's own handles would stream each request apart, at a message a token, and cannot be aimed at one replica.
"""

import asyncio
import ipaddress
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from precast.runtime.cluster import actors, scaling
from precast.runtime.cluster.options import ClusterOptions
from precast.runtime.cluster.shipping import Remote
from precast.runtime.cluster.wire import code_digest
from precast.runtime.errors import EngineError

HEALTH_SECONDS = 3  # Serve replaces a replica after three checks fail
SCALE_UP_SECONDS = 5  # for which more replicas must have been wanted
SCALE_DOWN_SECONDS = 300


@dataclass(frozen=True)
class Shape:
    """What each stage of each replica is given."""

    cluster: ClusterOptions
    cpus: int
    has_gpu: bool
    memory_mib: float | None

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, **({"GPU": 1} if self.has_gpu else {})}


def bind_replicas(shape: Shape, lease: Any = None) -> Any:
    """Return the Serve application of the replicas. It deletes itself once the placement group `lease` is removed."""
    cluster = shape.cluster
    count: dict[str, Any] = {"num_replicas": cluster.min_replicas}
    if cluster.max_replicas > cluster.min_replicas:
        config = AutoscalingConfig(
            min_replicas=cluster.min_replicas,
            max_replicas=cluster.max_replicas,
            look_back_period_s=20,
            upscale_delay_s=SCALE_UP_SECONDS,
            downscale_delay_s=SCALE_DOWN_SECONDS,
            policy=AutoscalingPolicy(policy_function=scaling.wanted_replicas),
        )
        count = {"autoscaling_config": config}
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=[shape.bundle] * cluster.stages,
        # GPUs in one machine are closest. On CPUs, the reason for stages is other machines' memory.
        placement_group_strategy="PACK" if shape.has_gpu else "SPREAD",
        health_check_period_s=HEALTH_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        **count,
    )
    return deployment.bind(shape, code_digest(), lease)


async def find_workers(application: str, known: Collection[str]) -> Mapping[str, Remote]:
    """Return an application's workers, by their replicas' names, but for those that are `known`."""

    def find() -> dict[str, Remote]:
        found = {}
        for actor in ray.util.list_named_actors(all_namespaces=True):
            if actor["namespace"] == _namespace(application) and actor["name"] not in known:
                with suppress(ValueError):  # it has just ended
                    found[actor["name"]] = actors.remote(ray.get_actor(**actor))
        return found

    try:
        return await asyncio.to_thread(find)
    except RayError as error:
        raise ConnectionError(str(error)) from error


class Replica:
    """Owns a worker, which ends with it."""

    async def __init__(self, shape: Shape, digest: str, lease: Any) -> None:  # type: ignore[misc]
        if digest != code_digest():
            raise EngineError(f"Node {ray.util.get_node_ip_address()} has another Precast. Install the same on all.")
        from precast.runtime.cluster.worker_actor import WorkerActor

        _keep_to_loopback()
        context = serve.get_replica_context()
        self._application = context.app_name
        self._lease = lease
        options = {"name": context.replica_tag, "namespace": _namespace(self._application), **actors.in_bundle(0)}
        actor = ray.remote(WorkerActor).options(**options).remote(shape.cpus, shape.cluster.stages, shape.memory_mib)
        self._worker = actors.remote(actor)
        await self._worker("demand")

    async def check_health(self) -> None:
        """Raise if the worker or one of its engines has failed."""
        if self._lease and ray.util.placement_group_table(self._lease)["state"] == "REMOVED":
            await asyncio.to_thread(serve.delete, self._application, _blocking=False)  # its front was killed
        await self._worker("demand")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Return what `scaling.wanted_replicas` reads."""
        return {scaling.DEMAND: await self._worker("demand")}


def _keep_to_loopback() -> None:
    """Where Ray listens on loopback alone, have Serve do so too: once a replica is made, it opens a port to all."""
    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        from ray.serve._private import replica

        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def _namespace(application: str) -> str:
    return f"precast/{application}"
