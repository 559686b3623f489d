"""Prometheus metrics, under the names that vLLM's dashboards and routers know."""

import threading
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from precast.runtime.core.loop import Loop
from precast.runtime.core.stats import LoopStats

PREFIX = "precast:"
LABEL = "model_name"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)

# Counted as requests run
COUNTERS = {
    "prompt_tokens": "Prompt tokens processed, cached or not.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "generation_tokens": "Tokens generated.",
    "model_loads": "Times that the model was loaded.",
}
HISTOGRAMS = {
    "time_to_first_token": "From arrival to the first token.",
    "inter_token_latency": "Between one token and the next.",
    "e2e_request_latency": "From arrival to the last token.",
}
# Read from the loops as they stand
GAUGES = {
    "num_requests_running": "Sequences that hold pages.",
    "num_requests_waiting": "Sequences in the queue.",
    "kv_cache_usage_perc": "Fullest pool in use, 0 to 1.",
    "model_loaded": "1 while the model is in memory.",
}
TOTALS = {
    "num_preemptions": "Sequences sent back to wait.",
    "steps": "Steps of the engine.",
    "spec_decode_num_draft_tokens": "Draft tokens verified.",
    "spec_decode_num_accepted_tokens": "Draft tokens accepted.",
}


class ModelMetrics:
    """One model's figures, which go on from where they were when it is loaded again."""

    def __init__(self, name: str, counters: dict[str, Counter], histograms: dict[str, Histogram]) -> None:
        self._name = name
        self._finished = counters["requests_finished"]
        self._loads = counters["model_loads"].labels(name)
        self.prompt_tokens = counters["prompt_tokens"].labels(name)
        self.prefix_cache_hits = counters["prefix_cache_hits"].labels(name)
        self.generation_tokens = counters["generation_tokens"].labels(name)
        self.time_to_first_token = histograms["time_to_first_token"].labels(name)
        self.inter_token_latency = histograms["inter_token_latency"].labels(name)
        self.e2e_request_latency = histograms["e2e_request_latency"].labels(name)
        self._loops: list[Loop] = []  # two, while a replaced plan finishes its requests
        self._earlier = LoopStats()
        self._lock = threading.Lock()

    def count_finished(self, reason: str, sequences: int = 1) -> None:
        """Count sequences that have ended."""
        self._finished.labels(self._name, reason).inc(sequences)

    def follow(self, loop: Loop) -> None:
        """Start reading the loop of a plan that has been loaded."""
        with self._lock:
            self._loops.append(loop)
        self._loads.inc()

    def unfollow(self, loop: Loop) -> None:
        """Keep the totals of a loop whose plan has been unloaded."""
        with self._lock:
            self._loops.remove(loop)
            self._earlier = LoopStats.total([self._earlier, loop.stats().ended()])

    def read(self) -> dict[str, float]:
        """Return the value of each of `GAUGES` and `TOTALS`."""
        with self._lock:
            stats = LoopStats.total([self._earlier, *(loop.stats() for loop in self._loops)])
            return {**stats._asdict(), "model_loaded": float(bool(self._loops))}


class Metrics:
    """Counts are of sequences: a request with `n` choices is `n` of them."""

    def __init__(self, models: Sequence[str], others: Iterable[Collector] = ()) -> None:
        self._registry = registry = CollectorRegistry()
        counters = {name: Counter(PREFIX + name, text, [LABEL], registry=registry) for name, text in COUNTERS.items()}
        counters["requests_finished"] = Counter(
            f"{PREFIX}requests_finished", "Sequences that have ended.", [LABEL, "reason"], registry=registry
        )
        histograms = {
            name: Histogram(f"{PREFIX}{name}_seconds", text, [LABEL], buckets=SECONDS, registry=registry)
            for name, text in HISTOGRAMS.items()
        }
        self._models = {name: ModelMetrics(name, counters, histograms) for name in models}
        for collector in (self, *others):
            registry.register(collector)
        ProcessCollector(registry=registry)

    def of(self, model: str) -> ModelMetrics:
        """Return one model's figures."""
        return self._models[model]

    def collect(self) -> Iterator[Metric]:
        """Yield the loops' state."""
        values = {model: own.read() for model, own in self._models.items()}
        for name, text in (GAUGES | TOTALS).items():
            family = (GaugeMetricFamily if name in GAUGES else CounterMetricFamily)(PREFIX + name, text, labels=[LABEL])
            for model, own in values.items():
                family.add_metric([model], own[name])
            yield family

    def render(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)
