"""Write a benchmark's report as one HTML file with charts."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any

from precast.runtime.bench.results import LoadReport, Percentiles
from precast.runtime.bench.tables import LATENCY_NAMES, LOAD_NAMES, heading, load_table, number

COLOURS = ("#1f6fb2", "#d9822b", "#b5363c")
WIDTH, HEIGHT = 460, 290  # of a chart
LEFT, RIGHT, TOP, BOTTOM = 58, 20, 52, 46  # its margins
STYLE = (
    "body{font:15px system-ui,sans-serif;max-width:980px;margin:2em auto;padding:0 1em;color:#222}"
    "table{border-collapse:collapse;margin:1em 0}td,th{padding:.3em .9em;border-bottom:1px solid #ddd;text-align:right}"
    "th:first-child{text-align:left;font-weight:400}svg{max-width:100%;font-size:12px}"
)


def render_page(report: LoadReport) -> str:
    """Return a page that needs no script and no network."""
    results = sorted(report.results, key=lambda result: result.load)
    loads = [result.load for result in results]
    axis = LOAD_NAMES[report.load]
    charts = []
    for key, name in LATENCY_NAMES.items():
        latencies = [getattr(result, key) for result in results]
        series = {rank: [getattr(latency, rank) for latency in latencies] for rank in Percentiles.__struct_fields__}
        charts.append(_chart(f"{name} (ms)", axis, loads, series))
    rates = [result.output_tokens_per_second for result in results]
    charts.append(_chart("Output tokens a second", axis, loads, {"all streams": rates}))
    rows = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for name, *cells in load_table(report)
    )
    notes = "".join(f"<p>{escape(note)}</p>" for note in report.notes)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>precast bench</title><style>{STYLE}</style>'
        f"<h1>Latency against load</h1><p>{escape(heading(report))}, {report.date}</p>"
        f"{''.join(charts)}<table>{rows}</table>{notes}</html>\n"
    )


def _chart(title: str, axis: str, loads: Sequence[float], series: dict[str, list[Any]]) -> str:
    """Return a line chart as SVG. It is drawn here so that a packaged runtime needs no plotting library."""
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
