"""Size the replicas for a cluster, deploy them, and take them away again."""

import logging
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.schema import LoggingConfig
from ray.util.placement_group import placement_group, remove_placement_group

from precast.runtime.cluster.deployment import Shape, bind_replicas, find_workers
from precast.runtime.cluster.fleet import Fleet
from precast.runtime.cluster.options import ClusterOptions
from precast.runtime.cluster.start import within
from precast.runtime.engine_client import EngineOptions
from precast.runtime.errors import EngineError, OptionError
from precast.runtime.plan.folder import Plan

ROOM_SECONDS = 15  # for the resources of an earlier server to come free
DEPLOY_SECONDS = 180
DELETE_SECONDS = 15  # after which the lease sees to it

log = logging.getLogger("precast.server")


def choose_shape(
    plans: Sequence[Plan], cluster: ClusterOptions, engine: EngineOptions, memory_mib: float | None
) -> Shape:
    """Give each stage `--threads` CPUs, or else an even share of the cluster's, and a GPU if the plans can use one."""
    nodes = _node_resources()
    if engine.device:
        has_gpu = engine.device.startswith(("cuda", "rocm"))
    else:
        is_built = any(target.needs.gpu for plan in plans for target in plan.manifest.targets)
        has_gpu = is_built and any(node.get("GPU") for node in nodes)
    count = cluster.max_replicas * cluster.stages
    # A replica on a GPU leaves its node's other GPUs their share of the cores.
    sizes = [(int(x.get("CPU", 0)), int(x.get("GPU", 0))) for x in nodes]
    if has_gpu:
        even = min((cpus // gpus for cpus, gpus in sizes if gpus), default=1)
    else:
        most = max(cpus for cpus, _ in sizes)
        even = next((each for each in range(most, 0, -1) if sum(cpus // each for cpus, _ in sizes) >= count), 1)
    return Shape(cluster, engine.threads or max(even, 1), has_gpu, memory_mib)


@contextmanager
def deployed(shape: Shape, name: str) -> Iterator[Fleet]:
    """Run replicas until the block ends, in place of any that a server of this name on this machine left behind."""
    application = re.sub(r"[^\w.-]", "-", f"precast-{socket.gethostname()}-{name}")
    quiet = LoggingConfig(log_level="ERROR", enable_access_log=False)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with ExitStack() as stack:
        is_shared = shape.cluster.address is not None
        if is_shared and application in serve.status().applications:
            serve.delete(application)
        _require_room(shape)
        # Serve's applications outlive their driver, and a placement group does not.
        lease = placement_group([{"memory": 1}]) if is_shared else None
        serve.start(proxy_location="Disabled", logging_config=quiet)
        if is_shared:
            stack.callback(_delete, application)
        run = partial(serve.run, bind_replicas(shape, lease), name=application, route_prefix=None, logging_config=quiet)
        try:
            within(DEPLOY_SECONDS, run)
        except (RuntimeError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2] or f"None was ready in {DEPLOY_SECONDS} seconds."
            raise EngineError(f"The replicas did not start. {cause} Every node needs Precast with Ray.") from error
        fleet = stack.enter_context(closing(Fleet(partial(find_workers, application))))
        fleet.wait_for_replicas(shape.cluster.min_replicas)
        yield fleet


def _node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _require_room(shape: Shape) -> None:
    """Ask Ray for what the fewest replicas need, since Serve would wait for it for ever."""
    cluster = shape.cluster
    count = cluster.min_replicas * cluster.stages
    nodes = _node_resources()
    room = sum(min(int(node.get(kind, 0) // amount) for kind, amount in shape.bundle.items()) for node in nodes)
    if room >= count:
        trial = placement_group([shape.bundle] * count)
        is_free = trial.wait(ROOM_SECONDS)
        remove_placement_group(trial)
        if is_free:
            if room < cluster.max_replicas * cluster.stages:
                log.warning("There is room for %d replicas, until the cluster grows.", room // cluster.stages)
            return
    free = ray.available_resources()
    each = " and ".join(f"{amount:g} {kind}" for kind, amount in shape.bundle.items())
    found = " and ".join(
        f"{free.get(kind, 0):g} of {sum(node.get(kind, 0) for node in nodes):g} {kind}" for kind in shape.bundle
    )
    where = f"the cluster has {found} free, on {len(nodes)} node{'s' * (len(nodes) > 1)}"
    raise OptionError(
        f"--replicas {cluster.min_replicas} and --stages {cluster.stages} need {count} times {each}, and "
        f"{where if cluster.address else f'this machine has {found} free'}. Lower one of them or --threads, or "
        f"{'add nodes' if cluster.address else 'give a larger cluster as --ray-address'}.",
        field="replicas",
    )


def _delete(application: str) -> None:
    """Leave a shared cluster as it was. A Serve that was started with no proxies would give the next user no HTTP."""

    def delete() -> None:
        serve.delete(application)
        status = serve.status()
        if not (status.applications or status.proxies):
            serve.shutdown()

    with suppress(TimeoutError, RayError):
        within(DELETE_SECONDS, delete)
