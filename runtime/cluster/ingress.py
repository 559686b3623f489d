"""The front as a Ray Serve deployment, behind Serve's own HTTP proxies, for a cluster that is given a config."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from ray import serve
from starlette.applications import Starlette
from starlette.routing import Mount

from precast.runtime.cluster.client import ClusterHost
from precast.runtime.cluster.deployment import Shape, bind_replicas, find_workers
from precast.runtime.cluster.fleet import Fleet
from precast.runtime.engine_client import EngineOptions
from precast.runtime.server import limits
from precast.runtime.server.access import Access
from precast.runtime.server.gate import log
from precast.runtime.server.models import Models, NamedPlan
from precast.runtime.server.routes import create_app
from precast.runtime.server.service import Service

ON_THE_HEAD = {"node:__internal_head__": 0.001}  # the one node that must have the plans


def bind_front(
    plans: Sequence[NamedPlan], shape: Shape, options: EngineOptions, access: Access, max_queue: int, drain_seconds: int
) -> Any:
    """Return the Serve application of a front and its replicas."""
    deployment = serve.deployment(
        serve.ingress()(Front),
        ray_actor_options={"num_cpus": 0, "resources": ON_THE_HEAD},
        max_ongoing_requests=limits.MAX_CONNECTIONS,  # the front has a queue of its own
        graceful_shutdown_timeout_s=drain_seconds,
    )
    return deployment.bind(bind_replicas(shape), plans, options, access, max_queue)


class Front:
    """Has the routes of `precast serve`. It is given its `replicas` only so that Serve deploys them with it."""

    async def __init__(  # type: ignore[misc]
        self, replicas: object, plans: Sequence[NamedPlan], options: EngineOptions, access: Access, max_queue: int
    ) -> None:
        logging.basicConfig(format="%(asctime)s %(message)s")
        log.setLevel(logging.INFO)
        fleet = Fleet(partial(find_workers, serve.get_replica_context().app_name))
        models = await asyncio.to_thread(Models, plans, options, ClusterHost(fleet))
        await models.start()
        self._app = create_app(Service(models, max_queue), access)

    def __serve_build_asgi_app__(self) -> Starlette:
        return Starlette(routes=[Mount("", self._app)])  # which answers the lifespan messages
