"""What a loop says of itself, under the names of the metrics that show it."""

from collections.abc import Iterable
from typing import NamedTuple

from precast.runtime.core.scheduler import Scheduler


class LoopStats(NamedTuple):
    """Three gauges, and then counts that only grow."""

    num_requests_running: int = 0
    num_requests_waiting: int = 0
    kv_cache_usage_perc: float = 0.0
    num_preemptions: int = 0
    steps: int = 0
    spec_decode_num_draft_tokens: int = 0
    spec_decode_num_accepted_tokens: int = 0

    @classmethod
    def of(cls, scheduler: Scheduler) -> "LoopStats":
        """Read a scheduler, from any thread."""
        return cls(
            len(scheduler.running),
            len(scheduler.waiting),
            scheduler.cache.usage,
            scheduler.num_preemptions,
            scheduler.num_steps,
            scheduler.num_draft_tokens,
            scheduler.num_accepted_tokens,
        )

    @classmethod
    def total(cls, parts: Iterable["LoopStats"]) -> "LoopStats":
        """Add up several loops. The cache's usage is the fullest one's."""
        columns = dict(zip(cls._fields, zip(cls(), *parts, strict=True), strict=True))
        return cls._make((max if name == "kv_cache_usage_perc" else sum)(own) for name, own in columns.items())

    def ended(self) -> "LoopStats":
        """Return what still counts once the loop is gone."""
        return self._replace(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0.0)
