"""Lay a benchmark's results out as headings and tables of text."""

from msgspec.structs import astuple

from precast.runtime.bench.results import LoadReport, LoadResult, ProfileReport, StepProfile

LOAD_NAMES = {"concurrency": "Clients at once", "rate": "Requests a second"}
LATENCY_NAMES = {
    "first_token_ms": "Time to first token",
    "between_tokens_ms": "Time between tokens",
    "total_ms": "Total time",
}


def number(value: float | None) -> str:
    """Return a value with three significant figures, or with more if they are all before the point."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def heading(report: LoadReport | ProfileReport) -> str:
    """Return a line that says what was measured, and on what."""
    if (machine := report.machine) is None:
        return report.model
    return (
        f"{report.model} on {machine.cpu}, {machine.target}, {machine.threads} threads, "
        f"{machine.bandwidth_gb_per_second:.1f} GB/s measured"
    )


def load_table(report: LoadReport) -> list[list[str]]:
    """Return a table with one column for each level of load."""
    columns = [_load_column(report, result) for result in report.results]
    return [[name, *(column[name] for column in columns)] for name in columns[0]]


def _load_column(report: LoadReport, result: LoadResult) -> dict[str, str]:
    served = max(result.requests - result.failed, 1)
    tokens = (result.prompt_tokens, result.cached_tokens, result.output_tokens)
    column = {
        LOAD_NAMES[report.load]: f"{result.load:g}",
        "Requests (failed)": f"{result.requests} ({result.failed})",
        "Mean tokens in / cached / out": " / ".join(f"{count / served:.0f}" for count in tokens),
        "Replies a second": number(result.requests_per_second),
        "Output tokens a second": number(result.output_tokens_per_second),
    }
    for key, name in LATENCY_NAMES.items():
        column[f"{name}, ms, p50 / p95 / p99"] = " / ".join(map(number, astuple(getattr(result, key))))
    if report.machine:
        rates = (result.decode.measured, result.decode.predicted) if result.decode else (None, None)
        column["A stream's tokens/s, measured / predicted"] = " / ".join(map(number, rates))
    return column


def step_heading(step: StepProfile) -> str:
    """Return a line that says what a profiled step computes, and how long it takes."""
    return (
        f"{step.sequences} x {step.tokens} tokens, to a context of {step.context}: {number(step.ms)} ms, "
        f"{step.share_of_roofline:.0%} of the roofline at {step.bandwidth_gb_per_second:.1f} GB/s"
    )


def kernel_table(step: StepProfile) -> list[list[str]]:
    """Return a table of a profiled step's kernels, slowest first."""
    rows = [["Kernel", "Weights", "Calls", "ms", "Of step", "GB/s", "GMAC/s", "Of the roofline"]]
    for kernel in step.kernels:
        times = (str(kernel.calls), number(kernel.ms), f"{kernel.ms / step.ms:.1%}")
        rates = (number(count / kernel.ms / 1e6 or None) for count in (kernel.bytes, kernel.products))
        share = f"{kernel.share_of_roofline:.0%} of {kernel.bound}" if kernel.bound else "-"
        rows.append([kernel.name, kernel.weights or "-", *times, *rates, share])
    rest = step.ms - sum(kernel.ms for kernel in step.kernels)
    return [*rows, ["between kernels", "-", "-", number(rest), f"{rest / step.ms:.1%}", "-", "-", "-"]]
