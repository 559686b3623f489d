"""Listen, load the plan, and serve until a signal, then let open requests finish."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
from numbers import Integral, Real

import uvicorn

from precast.runtime.core import Core, EngineOptions
from precast.runtime.errors import OptionError
from precast.runtime.params import check_number
from precast.runtime.server.gate import log
from precast.runtime.server.routes import create_app


def serve(
    plan: str | os.PathLike[str],
    options: EngineOptions,
    *,
    host: str,
    port: int,
    api_key: str | None,
    max_queue: int,
    drain_seconds: int,
) -> None:
    """Call it on the main thread, which gets the signals."""
    check_number("port", port, Integral, 0, 65535)
    check_number("max_queue", max_queue, Integral, 1)
    check_number("drain_seconds", drain_seconds, Real, 0)
    if api_key == "":
        raise OptionError("The API key is empty. Give a key, or none at all.", field="api_key")
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    with _bind(host, port) as listener, contextlib.closing(Core(plan, options)) as core:
        config = uvicorn.Config(
            create_app(core, api_key=api_key, max_queue=max_queue),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that none reuses a closing connection
            timeout_graceful_shutdown=drain_seconds,
        )
        server = uvicorn.Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises its signal again once it has drained
            signal.signal(number, server.handle_exit)
        listener.listen(config.backlog)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who can reach this address can use the model. Set --api-key.")
        log.info(
            "Serving %s at http://%s:%d/v1 (%s, %d threads, %d tokens of KV cache)",
            *(core.plan.name, f"[{address}]" if ":" in address else address, port),
            *(core.target.name, core.threads, core.cache_tokens),
        )
        server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Before the plan loads, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OptionError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from error
    return listener
