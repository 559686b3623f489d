"""Call Ray's actors as the rest of the cluster's code expects, and find out what a process has been given."""

from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from precast.runtime.cluster.shipping import Remote
from precast.runtime.system import hardware

GPU_SLICE = 0.01  # a bundle's GPU is its replica's alone, but an old plan's stage and a new one's both need to see it


def remote(actor: Any) -> Remote:
    """Return a caller that raises a method's own exception, or `ConnectionError` for any of Ray's."""

    async def call(method: str, *arguments: Any) -> Any:
        try:
            return await getattr(actor, method).remote(*arguments)
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise ConnectionError(f"its process is gone ({type(error).__name__})") from None

    return call


def in_bundle(number: int) -> dict[str, Any]:
    """Return the options of an actor that is to use a bundle of this replica's placement group."""
    group = ray.util.get_current_placement_group()
    assert group
    return {
        "enable_task_events": False,  # there are calls at every step
        "num_cpus": 0,
        "num_gpus": GPU_SLICE if "GPU" in group.bundle_specs[number] else 0,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(
            group, number, placement_group_capture_child_tasks=True
        ),
    }


def node_share(cpus: int) -> float:
    """Return the share of this node that so many of Ray's CPUs are."""
    own = ray.get_runtime_context().get_node_id()
    return min(cpus / next(float(node["Resources"]["CPU"]) for node in ray.nodes() if node["NodeID"] == own), 1)


def default_threads(cpus: int) -> int:
    """Return the cores behind so many of Ray's CPUs, which count each hyperthread unless it was told otherwise."""
    return max(min(cpus, int(node_share(cpus) * hardware.usable_cpus())), 1)
