"""The front's records: of a model that the replicas hold, and of a request that one of them is running."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import xxhash

from precast.runtime.cluster.shipping import Offer
from precast.runtime.cluster.wire import ModelSpec
from precast.runtime.core.generation import Generation
from precast.runtime.core.loop import Listener
from precast.runtime.core.request import Request
from precast.runtime.core.stats import LoopStats
from precast.runtime.engine_client import EngineOptions
from precast.runtime.lora.adapter import read_adapters
from precast.runtime.plan.folder import Plan

if TYPE_CHECKING:
    from precast.runtime.cluster.link import Link


@dataclass(eq=False)
class Served:
    """One build of a model. Its plans stay open, so a replica can be sent them after their folders have moved on."""

    name: str
    plan: Plan
    options: EngineOptions
    stats: dict[str, LoopStats] = field(default_factory=dict)  # by replica, lost ones too
    cache_tokens: int = 0  # of the smallest cache that a replica has for it
    description: str = ""

    @cached_property
    def plans(self) -> dict[Offer, Plan]:
        """The model's plan, and then any draft's."""
        plans = [self.plan, *([Plan.of(self.options.draft)] if self.options.draft else [])]
        return {Offer.of(plan): plan for plan in plans}

    @cached_property
    def spec(self) -> ModelSpec:
        offers = list(self.plans)
        adapters = read_adapters(self.options.lora or {})
        options = dataclasses.replace(self.options, draft=None, chat_template=None, lora=None)
        digests = [x.digest for x in offers], [(name, adapter.digest) for name, adapter in adapters.items()]
        key = xxhash.xxh3_128_hexdigest(ascii((self.name, options, digests)).encode())
        draft = offers[-1] if self.options.draft else None
        return ModelSpec(key, self.name, offers[0], draft, dataclasses.replace(options, lora=adapters))


@dataclass(eq=False)
class Flight:
    """A generation, which stays as it was made, and how far its caller has got."""

    model: Served
    generation: Generation
    listener: Listener
    reply: list[int] = field(default_factory=list)
    link: "Link | None" = None
    number: int = 0  # of its latest order
    is_started: bool = False  # on that order
    num_losses: int = 0  # of replicas, since its last token
    stranded_since: float | None = None

    @property
    def cache_tokens(self) -> int:
        """The most that it can take of a KV cache. The last token is never computed."""
        if not self.model.plan.manifest.state:
            return 0
        return self.generation.num_prompt_tokens + max(self.generation.num_tokens_left - 1, 0)

    def page_keys(self) -> list[bytes]:
        """Return the names of the full pages that it has so far, as a prefix cache would have them."""
        manifest = self.model.plan.manifest
        own = self.generation.request
        request = (
            Request(own.tokens + self.reply, 0, owner=own.owner, page_keys=own.page_keys[:]) if self.reply else own
        )
        count = (len(request.tokens) - 1) // manifest.page_size
        if not (count and manifest.state and self.model.options.prefix_cache):
            return []
        request.page_key(count - 1, manifest.page_size)
        return request.page_keys
