"""Prometheus metrics, under the names that vLLM's dashboards and routers know."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from precast.runtime.core.scheduler import Scheduler

PREFIX = "precast:"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    """Counts are of sequences: a request with `n` choices is `n` of them."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"{PREFIX}{name}_seconds", text, buckets=SECONDS, registry=registry)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens processed, cached or not.")
        self.prefix_cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.finished = counter("requests_finished", "Sequences that have ended.", "reason")
        self.time_to_first_token = histogram("time_to_first_token", "From arrival to the first token.")
        self.inter_token_latency = histogram("inter_token_latency", "Between one token and the next.")
        self.e2e_request_latency = histogram("e2e_request_latency", "From arrival to the last token.")

    def collect(self) -> Iterable[Metric]:
        """Return the scheduler's state, read as it stands."""
        scheduler = self._scheduler
        return [
            GaugeMetricFamily(f"{PREFIX}num_requests_running", "Sequences that hold pages.", len(scheduler.running)),
            GaugeMetricFamily(f"{PREFIX}num_requests_waiting", "Sequences in the queue.", len(scheduler.waiting)),
            GaugeMetricFamily(f"{PREFIX}kv_cache_usage_perc", "Fullest pool in use, 0 to 1.", scheduler.cache.usage),
            CounterMetricFamily(f"{PREFIX}num_preemptions", "Sequences sent back to wait.", scheduler.num_preemptions),
            CounterMetricFamily(f"{PREFIX}steps", "Steps of the engine.", scheduler.num_steps),
            CounterMetricFamily(
                f"{PREFIX}spec_decode_num_draft_tokens", "Draft tokens verified.", scheduler.num_draft_tokens
            ),
            CounterMetricFamily(
                f"{PREFIX}spec_decode_num_accepted_tokens", "Draft tokens accepted.", scheduler.num_accepted_tokens
            ),
        ]

    def render(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)
