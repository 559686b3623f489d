"""A benchmark's report as a table, and as one HTML file with charts."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any

from precast.runtime.bench.load import LATENCIES

LOAD_NAMES = {"concurrency": "Clients at once", "rate": "Requests a second"}
COLOURS = ("#1f6fb2", "#d9822b", "#b5363c")
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 460, 290, 58, 20, 52, 46
STYLE = (
    "body{font:15px system-ui,sans-serif;max-width:980px;margin:2em auto;padding:0 1em;color:#222}"
    "table{border-collapse:collapse;margin:1em 0}td,th{padding:.3em .9em;border-bottom:1px solid #ddd;text-align:right}"
    "th:first-child{text-align:left;font-weight:400}svg{max-width:100%;font-size:12px}"
)


def number(value: float | None) -> str:
    """Three significant figures, or more before the point."""
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def heading(report: dict[str, Any]) -> str:
    """What was measured, and on what."""
    if machine := report.get("machine"):
        where = "{cpu}, {target}, {threads} threads, {bandwidth_gb_per_second:.1f} GB/s measured".format(**machine)
        return f"{report['model']} on {where}"
    return str(report["model"])


def table(report: dict[str, Any]) -> list[list[str]]:
    """One column for each level of load."""
    columns = []
    for result in report["results"]:
        served = max(result["requests"] - result["failed"], 1)
        column = {
            LOAD_NAMES[report["load"]]: f"{result['load']:g}",
            "Requests (failed)": f"{result['requests']} ({result['failed']})",
            "Mean tokens in / cached / out": " / ".join(
                f"{result[f'{kind}_tokens'] / served:.0f}" for kind in ("prompt", "cached", "output")
            ),
            "Replies a second": number(result["requests_per_second"]),
            "Output tokens a second": number(result["output_tokens_per_second"]),
        }
        for key, name in LATENCIES.items():
            column[f"{name}, ms, p50 / p95 / p99"] = " / ".join(map(number, result[key].values()))
        if "decode" in result:
            rates = (result["decode"] or {}).get
            column["A stream's tokens/s, measured / predicted"] = (
                f"{number(rates('measured'))} / {number(rates('predicted'))}"
            )
        columns.append(column)
    return [[name, *(column[name] for column in columns)] for name in columns[0]]


def step_heading(step: dict[str, Any]) -> str:
    """What a profiled step computes, and how long it takes."""
    return "{sequences} x {tokens} tokens, to a context of {context}: ".format(**step) + f"{number(step['ms'])} ms"


def kernel_table(step: dict[str, Any]) -> list[list[str]]:
    """A profiled step's kernels, slowest first."""
    rows = [["Kernel", "Weights", "Calls", "ms", "Of step", "GB/s", "GMAC/s", "Of the limit"]]
    for kernel in step["kernels"]:
        rates = (number(kernel[key] / kernel["ms"] / 1e6 or None) for key in ("bytes", "products"))
        limit = f"{kernel['share_of_limit']:.0%} of {kernel['limit']}" if kernel["limit"] else "-"
        times = (str(kernel["calls"]), number(kernel["ms"]), f"{kernel['ms'] / step['ms']:.1%}")
        rows.append([kernel["name"], kernel["weights"] or "-", *times, *rates, limit])
    rest = step["ms"] - sum(kernel["ms"] for kernel in step["kernels"])
    return [*rows, ["between kernels", "-", "-", number(rest), f"{rest / step['ms']:.1%}", "-", "-", "-"]]


def html(report: dict[str, Any]) -> str:
    """A page that needs no script and no network."""
    results = sorted(report["results"], key=lambda result: result["load"])
    loads, axis = [result["load"] for result in results], LOAD_NAMES[report["load"]]
    charts = [
        _chart(
            f"{name} (ms)", axis, loads, {rank: [result[key][rank] for result in results] for rank in results[0][key]}
        )
        for key, name in LATENCIES.items()
    ]
    rates = [result["output_tokens_per_second"] for result in results]
    charts.append(_chart("Output tokens a second", axis, loads, {"all streams": rates}))
    rows = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for name, *cells in table(report)
    )
    notes = "".join(f"<p>{escape(note)}</p>" for note in report["notes"])
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>precast bench</title><style>{STYLE}</style>'
        f"<h1>Latency against load</h1><p>{escape(heading(report))}, {report['date']}</p>"
        f"{''.join(charts)}<table>{rows}</table>{notes}</html>\n"
    )


def _chart(title: str, axis: str, loads: Sequence[float], series: dict[str, list[Any]]) -> str:
    highest = max((value for values in series.values() for value in values if value), default=1)
    unit = 10 ** math.floor(math.log10(highest / 4))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if 4 * unit * factor >= highest)

    def x(load: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * load / max(loads), 1)

    def y(value: float) -> float:
        return round(float(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * value / (4 * step)), 1)

    parts = [f'<text x="{LEFT}" y="20" font-size="15" font-weight="600">{title}</text>']
    for tick in (step * i for i in range(5)):
        parts.append(f'<path d="M{LEFT} {y(tick)}H{WIDTH - RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{number(tick)}</text>')
    parts += [f'<text x="{x(load)}" y="{y(0) + 17}" text-anchor="middle">{load:g}</text>' for load in loads]
    parts.append(f'<text x="{x(max(loads) / 2)}" y="{HEIGHT - 10}" text-anchor="middle">{axis}</text>')
    for i, ((name, values), colour) in enumerate(zip(series.items(), COLOURS, strict=False)):
        points = [(x(load), y(value)) for load, value in zip(loads, values, strict=True) if value is not None]
        line = " ".join(f"{across},{down}" for across, down in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{across}" cy="{down}" r="3" fill="{colour}"/>' for across, down in points]
        parts.append(f'<text x="{LEFT + 55 * i}" y="40" fill="{colour}">● {name}</text>')
    return f'<svg width="{WIDTH}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg>'
