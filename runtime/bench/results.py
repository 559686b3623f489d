"""What a benchmark finds. `precast bench --json` prints these structs as they are."""

from typing import Literal

from msgspec import Struct

LoadKind = Literal["concurrency", "rate"]


class Machine(Struct, frozen=True):
    """Where a plan ran."""

    cpu: str
    target: str
    threads: int
    bandwidth_gb_per_second: float  # of memory, past any cache


class Percentiles(Struct, frozen=True):
    """A latency in milliseconds. Each is None if nothing was measured."""

    p50: float | None
    p95: float | None
    p99: float | None


class DecodeRates(Struct, frozen=True):
    """One stream's tokens a second: at the bandwidth roofline, and from the median time between tokens."""

    predicted: float
    measured: float


class LoadResult(Struct, frozen=True):
    """What came back at one level of load. Failed requests take up time, but add no tokens and no latencies."""

    load: float
    requests: int
    failed: int
    first_error: str | None
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    mean_in_flight: float
    mean_decoding: float  # of those in flight, the ones between their first token and their last
    first_token_ms: Percentiles
    between_tokens_ms: Percentiles
    total_ms: Percentiles
    decode: DecodeRates | None = None


class LoadReport(Struct, frozen=True):
    """A whole benchmark. A server's has no `machine`."""

    model: str
    date: str
    load: LoadKind
    results: list[LoadResult]
    notes: list[str]
    machine: Machine | None = None


class KernelProfile(Struct, frozen=True):
    """All the calls of one kernel in a step."""

    name: str
    weights: str
    calls: int
    ms: float
    bytes: int
    products: int
    bound: Literal["bandwidth", "arithmetic"] | None  # the roof that allows it less, or None if no work is counted
    share_of_roofline: float


class StepProfile(Struct, frozen=True):
    """The median of several runs of one step, and the roofs that were measured between those runs."""

    sequences: int
    tokens: int  # of each sequence
    context: int
    ms: float
    share_of_roofline: float
    bandwidth_gb_per_second: float  # over as many bytes as the step reads
    products_per_second: dict[str, float]  # for each kind of arithmetic that the step uses and the target can time
    kernels: list[KernelProfile]  # slowest first


class ProfileReport(Struct, frozen=True):
    """A whole profile."""

    model: str
    machine: Machine
    steps: list[StepProfile]
