"""Start Ray on this machine alone, or join a cluster. Ray reads its settings as it is imported, so that waits."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import TypeVar
from unittest import mock

from precast.runtime.errors import OptionError
from precast.runtime.system import hardware

JOIN_SECONDS = 30
OBJECT_STORE_BYTES = 1 << 30  # for parts of plans and activations; only what is written takes memory
QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}

Result = TypeVar("Result")


@contextmanager
def running_ray(address: str | None) -> Iterator[None]:
    """Be connected to the cluster at an address, or to one that is started here and ends with the block."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with ExitStack() as stack:
        if address:
            _join(address)
        else:
            _start(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True))
            )
        import ray

        # Whatever `log_to_driver` says, Ray reports lost workers on standard output, where `run` writes its records.
        stack.enter_context(mock.patch.object(ray._private.worker, "_worker_logs_enabled", False))
        stack.callback(ray.shutdown)
        yield


def within(seconds: float, work: Callable[[], Result]) -> Result:
    """Return the result of a call that has no time limit of its own, or abandon it and raise `TimeoutError`."""
    result: Future[Result] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="precast-ray", daemon=True).start()
    return result.result(seconds)


def _start(folder: str) -> None:
    """Start a cluster that listens on loopback, needs a token that only its own processes have, and calls nobody.

    `folder` is for Ray's sockets, whose paths must be short.
    """
    os.environ |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    import ray
    from ray._private.node import Node

    on_sigterm = signal.getsignal(signal.SIGTERM)
    # Even with no dashboard and no usage statistics, the dashboard's process asks the clouds' metadata addresses where
    # it is, and no setting stops it. If Ray renames this method, the start fails, and still asks nobody.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=hardware.usable_cpus(),
            object_store_memory=min(OBJECT_STORE_BYTES, hardware.available_memory() // 4),
            include_dashboard=False,
            _temp_dir=folder,
            **QUIET,
        )
    signal.signal(signal.SIGTERM, on_sigterm)


def _join(address: str) -> None:
    import ray
    from ray.exceptions import AuthenticationError

    try:
        within(JOIN_SECONDS, lambda: ray.init(address, **QUIET))
    except AuthenticationError as error:
        raise OptionError(
            f"Cannot join the Ray cluster at {address}: the token is missing or wrong. Set RAY_AUTH_TOKEN to the "
            "cluster's, or RAY_AUTH_MODE=disabled if it has none.",
            field="ray_address",
        ) from error
    except (OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".") or f"there was no answer in {JOIN_SECONDS} seconds"
        raise OptionError(
            f"Cannot join the Ray cluster at {address}: {cause}. Check that this machine is one of its nodes "
            "(`ray status`), or leave out --ray-address to run here alone.",
            field="ray_address",
        ) from error
