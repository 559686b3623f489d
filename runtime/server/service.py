"""Find the model that a request names, and run the request on it. The routes know the models only through `Service`."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

import msgspec

from precast.runtime.api.body import decode_object
from precast.runtime.api.endpoints import Endpoint
from precast.runtime.api.errors import HttpError
from precast.runtime.api.job import Context, Job, StreamEvent
from precast.runtime.api.store import ResponseStore
from precast.runtime.errors import PrecastError
from precast.runtime.results import Piece
from precast.runtime.server.dispatch import Dispatcher, Ticket
from precast.runtime.server.gate import Exchange, log
from precast.runtime.server.models import Models


class Card(NamedTuple):
    """What `/v1/models` says of a model."""

    name: str
    task: str
    max_context: int
    parent: str | None  # an adapter's base


class Service:
    """Lives on the event loop. Work that grows with a request, such as tokenizing it, runs on a thread."""

    def __init__(self, models: Models, max_queue: int) -> None:
        self._models = models
        self._dispatcher = Dispatcher(max_queue)
        self.store = ResponseStore()

    def cards(self) -> list[Card]:
        """Describe every model, loaded or not, and then every adapter."""
        return [self.card(name) for name in (*self._models.names, *self._models.adapters.bases)]

    def card(self, name: str) -> Card:
        """Describe the model that answers to a name."""
        version = self._models.find(name).current
        parent = self._models.adapters.bases.get(name)
        return Card(name if parent else version.name, version.task, version.max_context, parent)

    async def answer(self, endpoint: Endpoint, exchange: Exchange) -> bytes | AsyncIterator[bytes]:
        """Return a response's JSON, or its server-sent events. The exchange's cleanup stops what is unfinished."""
        dispatcher = self._dispatcher
        ticket = self._admit(exchange)
        decode = partial(decode_object, exchange.body)
        fields = await dispatcher.compute(ticket, decode) if ticket.large_bytes else decode()

        model = self._models.find(fields.get("model"), endpoint.task)
        adapter = next((name for name in self._models.adapters.bases if name == fields.get("model")), None)
        exchange.facts["model"] = adapter or model.name
        version = await self._models.acquire(model, endpoint.task)
        exchange.cleanup.callback(self._models.release, version)
        assert version.core
        context = Context(
            version.core, exchange.api_key, exchange.id, store=self.store, served_name=model.name, adapter=adapter
        )
        job = await dispatcher.compute(ticket, partial(endpoint.prepare, context, fields))
        if isinstance(job, dict):
            return await dispatcher.compute(ticket, partial(msgspec.json.encode, job))

        self._models.check_health(version)
        dispatcher.submit(ticket, job, context.core.loop, version.metrics, generates=version.task == "generate")
        exchange.cleanup.callback(_log_usage, ticket, exchange)
        if job.stream:
            return self._stream(job, ticket, exchange)
        pieces: list[list[Piece]] = [[] for _ in job.generations]
        async for number, piece in dispatcher.pieces(ticket):
            pieces[number].append(piece)
        return await dispatcher.compute(ticket, lambda: msgspec.json.encode(job.whole(pieces)))

    async def compute(self, exchange: Exchange, work: Callable[[], bytes]) -> bytes:
        """Do work that needs no model, within the same limits."""
        return await self._dispatcher.compute(self._admit(exchange), work)

    def check_health(self) -> None:
        """Raise unless every loaded model is running its steps."""
        self._models.check_health()
        self._dispatcher.require_open()

    def render_metrics(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        return self._models.metrics.render()

    def close(self) -> None:
        """End every unfinished request with an error, and start no more."""
        refusal = HttpError(503, "The server is shutting down. Try again.", "shutting_down")
        self._dispatcher.close(refusal)
        self._models.refuse(refusal)

    def _admit(self, exchange: Exchange) -> Ticket:
        ticket = self._dispatcher.admit(len(exchange.body), exchange.arrived)
        exchange.cleanup.callback(self._dispatcher.release, ticket)
        return ticket

    async def _stream(self, job: Job, ticket: Ticket, exchange: Exchange) -> AsyncIterator[bytes]:
        failure = None
        try:
            async for number, piece in self._dispatcher.pieces(ticket):
                if events := job.on_piece(number, piece):
                    yield _encode(events)
        except Exception as error:  # the status is sent, so only an event can say that the reply is incomplete
            if not isinstance(error, PrecastError):
                log.exception("request %s failed", exchange.id)
            exchange.facts["error"] = type(error).__name__
            failure = error
        yield _encode(job.on_end(failure))


def _encode(events: list[StreamEvent]) -> bytes:
    return b"".join(
        (f"event: {name}\n".encode() if name else b"")
        + b"data: %b\n\n" % (data.encode() if isinstance(data, str) else msgspec.json.encode(data))
        for data, name in events
    )


def _log_usage(ticket: Ticket, exchange: Exchange) -> None:
    exchange.facts |= {
        "prompt_tokens": ticket.prompt_tokens,
        "completion_tokens": ticket.completion_tokens,
        "cached_tokens": sum(generation.num_cached_tokens for generation in ticket.generations),
        "tier": ticket.generations[0].request.tier,
    }
