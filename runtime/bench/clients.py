"""Send one query and note when its tokens arrive. `server_client.py` does so over HTTP."""

import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol

from precast.runtime.bench.workload import Query
from precast.runtime.engine_core import EngineCore
from precast.runtime.params import SamplingParams


@dataclass
class Trace:
    """What happened to one query. Times are from `time.perf_counter`."""

    due: float  # when it should have been sent, so that a late start counts against the server
    arrivals: list[float] = field(default_factory=list)  # of each chunk that carries a token
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class Client(Protocol):
    """Answers queries, from many threads at once."""

    name: str
    notes: set[str]

    def send(self, query: Query, trace: Trace) -> None:
        """Fill in `trace`, or raise a `PrecastError`."""


class PlanClient:
    """Sends queries to an engine in this process, with no HTTP."""

    def __init__(self, core: EngineCore) -> None:
        self.name = core.plan.name
        self.notes: set[str] = set()
        self._core = core

    def send(self, query: Query, trace: Trace) -> None:
        prompt = query.prompt if isinstance(query.prompt, str) else self._core.tokenizer.encode_chat(query.prompt)
        params = SamplingParams(max_tokens=query.max_tokens, temperature=0, ignore_eos=query.ignore_eos)
        generation = self._core.prepare(prompt, params)
        with closing(self._core.stream(generation)) as pieces:
            for piece in pieces:
                trace.arrivals.append(time.perf_counter())
                trace.output_tokens += len(piece.token_ids)
        trace.prompt_tokens = generation.num_prompt_tokens
        trace.cached_tokens = generation.num_cached_tokens
