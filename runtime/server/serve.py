"""Listen, load the plan, and serve until a signal, then let open requests finish."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import threading
from functools import partial
from numbers import Integral, Real

import uvicorn

from precast.runtime.engine_core import EngineCore, EngineOptions
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.params import check_number
from precast.runtime.server import limits
from precast.runtime.server.access import Access
from precast.runtime.server.connection import ACCEPT_BATCH, Connection, Connections
from precast.runtime.server.dispatch import Dispatcher
from precast.runtime.server.gate import log
from precast.runtime.server.routes import create_app

BACKLOG = 2048
FAREWELL_SECONDS = 1  # after draining, for the errors to reach their clients
EXIT_SECONDS = 5  # after draining, for the process to end


def serve(
    plan: str | os.PathLike[str],
    options: EngineOptions,
    access: Access,
    *,
    host: str,
    port: int,
    max_queue: int,
    drain_seconds: int,
) -> None:
    """Serve a plan until a signal. It must be called on the main thread, which gets the signals."""
    check_number("port", port, Integral, 0, 65535)
    check_number("max_queue", max_queue, Integral, 1)
    check_number("drain_seconds", drain_seconds, Real, 0)
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    with _bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        access.check_address(address)
        with contextlib.closing(EngineCore(plan, options)) as core:
            server = _Server(core, access, max_queue, drain_seconds)
            for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises its signal again once it has drained
                signal.signal(number, server.handle_exit)
            listener.listen(BACKLOG)
            log.info(
                "Serving %s at http://%s:%d/v1 (%s, %d threads, %d tokens of KV cache)",
                *(core.plan.name, f"[{address}]" if ":" in address else address, port),
                *(core.target.name, core.threads, core.cache_tokens),
            )
            threading.Thread(target=_warm_up, args=(core,), name="precast-warm-up", daemon=True).start()
            server.run([listener])


def _warm_up(core: EngineCore) -> None:
    """Learn the reply format and index the vocabulary, so that the first request with tools waits for neither."""
    with contextlib.suppress(PrecastError):  # a request that needs them is told what is wrong
        core.chat.grammars  # noqa: B018


class _Server(uvicorn.Server):
    """uvicorn's server, with bounded connections and a shutdown that ends on time."""

    def __init__(self, core: EngineCore, access: Access, max_queue: int, drain_seconds: int) -> None:
        self._dispatcher = Dispatcher(core, max_queue)
        self._connections = Connections()
        self._drain_seconds = drain_seconds
        config = uvicorn.Config(
            create_app(core, self._dispatcher, access),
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
        deadline = threading.Timer(self._drain_seconds + EXIT_SECONDS, _abandon)
        deadline.daemon = True
        deadline.start()
        await asyncio.wait([asyncio.ensure_future(super().shutdown(sockets))], timeout=self._drain_seconds)
        self._dispatcher.close()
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
