"""The soak's badly behaved clients. Each function is one round of a client that goes on until it is told to stop."""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
BODY_BYTES = 4 << 20
Json = dict[str, Any]


@dataclass(frozen=True)
class Victim:
    """A server on loopback."""

    port: int
    vocab_size: int
    stop: threading.Event

    @contextlib.contextmanager
    def connections(self, count: int, sent: bytes) -> Iterator[None]:
        """Open connections that send these bytes and read nothing. The server may close any of them."""
        with contextlib.ExitStack() as opened:
            for _ in range(count):
                client = opened.enter_context(socket.socket())
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
                client.settimeout(5)
                with contextlib.suppress(OSError):
                    client.connect(("127.0.0.1", self.port))
                    client.sendall(sent)
            yield


def request(**fields: Any) -> bytes:
    body = json.dumps(fields).encode()
    return HEAD % len(body) + body


def wide_schema(properties: int) -> Json:
    return {"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(properties)}}


def stay_silent(victim: Victim) -> None:
    """More connections than the server has descriptors, which send nothing or half a request."""
    with victim.connections(550, b""), victim.connections(550, HEAD % 100):
        victim.stop.wait(35)


def stall_in_large_bodies(victim: Victim) -> None:
    with victim.connections(300, HEAD % BODY_BYTES + b" " * (BODY_BYTES - 1)):
        victim.stop.wait(35)


def never_read(victim: Victim) -> None:
    costly = {"n": 64, "logprobs": 20, "max_tokens": 1000, "ignore_eos": True, "stream": True, "service_tier": "flex"}
    with (
        victim.connections(1, request(prompt="a", **costly)),
        victim.connections(1, request(prompt=[100] * 190, echo=True, **costly)),
    ):
        victim.stop.wait(40)


def ask_the_most_and_leave(victim: Victim) -> None:
    """The requests that take the longest to prepare. Two take half of the queue."""
    bias = dict.fromkeys(range(victim.vocab_size), 1)
    widest = {"type": "object", "properties": {name: wide_schema(990) for name in "abcde"}}
    for count, fields in [
        (2, {"prompt": list("abcd"), "n": 64, "logit_bias": bias, "max_tokens": 1000}),
        (2, {"prompt": "a", "n": 64, "structured_outputs": {"json": widest}, "max_tokens": 1000}),
        (6, {"prompt": "a", "structured_outputs": {"choice": [f"choice {i}" for i in range(10_000)]}}),
        (6, {"prompt": "word " * (BODY_BYTES // 5 - 10)}),
    ]:
        with victim.connections(count, request(**fields)):
            victim.stop.wait(1)
        victim.stop.wait(2)


BAD_CLIENTS: list[Callable[[Victim], None]] = [stay_silent, stall_in_large_bodies, never_read, ask_the_most_and_leave]

PAST_A_LIMIT: dict[str, bytes] = {
    "body": HEAD % (BODY_BYTES + 1),
    "n": request(prompt="a", n=65),
    "sequences": request(prompt=["a"] * 5, n=64),
    "context": request(prompt=[100] * 800_000),
    "context, as text": request(prompt="word " * 100_000),
    "log-probabilities": request(prompt="a", n=64, logprobs=20, max_tokens=1000),
    "properties": request(prompt="a", structured_outputs={"json": wide_schema(8000)}),
    "choices": request(prompt="a", structured_outputs={"choice": [str(number) for number in range(50_000)]}),
}
