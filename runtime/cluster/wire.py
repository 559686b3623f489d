"""What the front and a replica say to each other. Both have the same code, so a generation travels as a pickle."""

import copyreg
import functools
import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from precast.runtime.cluster.shipping import Offer
from precast.runtime.core.generation import Event, Findings, Generation
from precast.runtime.core.stats import LoopStats
from precast.runtime.engine_client import EngineClient, EngineOptions
from precast.runtime.sampling import categorical
from precast.runtime.text.grammar import Constraint, ConstraintRecipe, GrammarCompiler
from precast.runtime.text.tokenizer import Tokenizer

SILENCE_SECONDS = 10.0  # after which the front takes a replica for lost
HEARTBEAT_SECONDS = 2.0  # the longest that a replica keeps a poll waiting


class ModelSpec(NamedTuple):
    """One build of a model, as a replica is to load it."""

    key: str  # the same for the same name, plans and options
    name: str
    plan: Offer
    draft: Offer | None
    options: EngineOptions  # with no paths


class Loaded(NamedTuple):
    """What a replica says of a model that it has loaded."""

    cache_tokens: int
    description: str


class Order(NamedTuple):
    """A generation as it was made, and the tokens that its caller already has."""

    number: int
    generation: Generation
    reply: list[int]


class Report(NamedTuple):
    """What has happened on a replica since the last poll."""

    events: list[tuple[int, Event, Findings | None]]  # each with its order's number
    stats: dict[str, LoopStats]  # by a model's key


@functools.cache
def code_digest() -> str:
    """Return a hash of the runtime's source."""
    folder = Path(__file__).parents[1]
    return xxhash.xxh3_64_hexdigest(b"\0".join(path.read_bytes() for path in sorted(folder.rglob("*.py"))))


def pack(orders: Sequence[Order]) -> bytes:
    """Pickle orders without what a replica has of its own: the tokenizer, and the state of a grammar's parser."""
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {
        **copyreg.dispatch_table,
        Tokenizer: lambda _: (_own, ("tokenizer",)),
        Constraint: lambda constraint: (_own, ("constraint", constraint.recipe)),
    }
    pickler.dump(orders)
    return file.getvalue()


def _own(*_: object) -> Any:
    """Stand in a pickle for `Unpacker._own`."""
    raise pickle.UnpicklingError("Orders are read by an Unpacker.")


class Unpacker:
    """Reads orders for one engine."""

    def __init__(self, engine: EngineClient) -> None:
        self._tokenizer = tokenizer = engine.tokenizer
        self._sample_token = engine.sample_kernel or categorical.sample_token
        compiler = functools.cache(functools.partial(GrammarCompiler, tokenizer, engine.vocab_size))
        # An agent sends the same tools at every turn.
        self._constraint = functools.lru_cache(16)(lambda recipe: compiler(recipe.shown).follow(recipe))

    def unpack(self, packed: bytes) -> list[Order]:
        """Return the orders, with each generation moved past its reply so far."""
        unpickler = _Unpickler(io.BytesIO(packed))
        unpickler.replacements = {_own: self._own, categorical.sample_token: self._sample_token}
        orders: list[Order] = unpickler.load()
        for order in orders:
            order.generation.resume(order.reply)
        return orders

    def _own(self, kind: str, recipe: ConstraintRecipe | None = None) -> Tokenizer | Constraint:
        return self._tokenizer if kind == "tokenizer" else self._constraint(recipe).copy()


class _Unpickler(pickle.Unpickler):
    replacements: dict[object, object]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.replacements.get(found, found)
