"""Listen, load the first model, and serve until a signal, then let open requests finish."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from numbers import Integral, Real

import uvicorn

from precast.runtime.engine_client import EngineOptions
from precast.runtime.errors import OptionError
from precast.runtime.params import check_number
from precast.runtime.server import limits
from precast.runtime.server.access import Access
from precast.runtime.server.connection import ACCEPT_BATCH, Connection, Connections
from precast.runtime.server.gate import log
from precast.runtime.server.host import Host
from precast.runtime.server.models import Models, NamedPlan
from precast.runtime.server.routes import create_app
from precast.runtime.server.service import Service

BACKLOG = 2048
FAREWELL_SECONDS = 1  # after draining, for the errors to reach their clients
EXIT_SECONDS = 5  # after draining, for the process to end


def serve(
    find_plans: Callable[[], Sequence[NamedPlan]],
    open_host: Callable[[Sequence[NamedPlan], str], AbstractContextManager[Host]],
    options: EngineOptions,
    access: Access,
    *,
    host: str,
    port: int,
    max_queue: int,
    drain_seconds: int,
) -> None:
    """Serve plans until a signal. It must be called on the main thread, which gets the signals.

    `find_plans` may take minutes to compile them, so it is called once the address is known to be free and allowed.
    `open_host` is then given them, and that address.
    """
    check_number("port", port, Integral, 0, 65535)
    check_number("max_queue", max_queue, Integral, 1)
    check_number("drain_seconds", drain_seconds, Real, 0)
    logging.basicConfig(format="%(asctime)s %(message)s")
    with _bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        access.check_address(address)
        plans = find_plans()
        deadline = threading.Timer(drain_seconds + EXIT_SECONDS, _abandon)
        deadline.daemon = True
        with open_host(plans, f"{address}-{port}") as where:
            with closing(Models(plans, options, where)) as models:
                service = Service(models, max_queue)
                server = _Server(service, Connections(len(models.names)), access, drain_seconds, deadline)
                asyncio.run(_run(server, models, listener))
            deadline.cancel()  # a cluster may take longer to leave


async def _run(server: uvicorn.Server, models: Models, listener: socket.socket) -> None:
    engine = await models.start()
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises its signal again once it has drained
        signal.signal(number, server.handle_exit)
    listener.listen(BACKLOG)
    address, port = listener.getsockname()[:2]
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    log.setLevel(logging.INFO)
    names = ", ".join(models.names) + (f" ({engine})" if engine else "")
    names += "".join(f", {name} (an adapter of {base})" for name, base in models.adapters.bases.items())
    log.info("Serving %s at %s/v1, with a chat page at %s/", names, url, url)
    await server.serve([listener])
    log.setLevel(logging.WARNING)


class _Server(uvicorn.Server):
    """uvicorn's server, with bounded connections and a shutdown that ends on time."""

    def __init__(
        self, service: Service, connections: Connections, access: Access, drain_seconds: int, deadline: threading.Timer
    ) -> None:
        self._service = service
        self._deadline = deadline
        self._connections = connections
        self._drain_seconds = drain_seconds
        config = uvicorn.Config(
            create_app(service, access),
            interface="asgi3",
            http=partial(Connection, self._connections),  # type: ignore[arg-type]
            loop="asyncio",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=ACCEPT_BATCH,  # asyncio takes one number for both
            timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._deadline.start()
        await asyncio.wait([asyncio.ensure_future(super().shutdown(sockets))], timeout=self._drain_seconds)
        self._service.close()
        for _ in range(2):
            if self.server_state.tasks:
                await asyncio.wait(self.server_state.tasks, timeout=FAREWELL_SECONDS)
            self._connections.drop_all()


def _abandon() -> None:
    log.error("A step has not finished in time for the shutdown, and is abandoned.")
    os._exit(1)


def _bind(host: str, port: int) -> socket.socket:
    """Take the port before the plan loads, so that one in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OptionError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from error
    return listener
