"""Draw the README's chart, from the figures that `speed.py --json` saved."""

import argparse
import json
from pathlib import Path

from charts import OURS, THEIRS, new_figure, save
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MEASURES = ("prefill", "decode", "16 at once")
LABEL_ROOM = 1.65  # the width of a panel, over its longest bar


def draw_panel(axes: Axes, rates: dict[str, float]) -> None:
    """Draw a bar for each engine. Precast's label has its ratio to the fastest peer."""
    labels = {engine: f"{rate:,.0f}" for engine, rate in rates.items()}
    if peers := [rate for engine, rate in rates.items() if engine != "Precast"]:
        labels["Precast"] += f" ({rates['Precast'] / max(peers):.2f}\N{MULTIPLICATION SIGN})"
    for engine, rate in rates.items():
        colour = OURS if engine == "Precast" else THEIRS
        axes.bar_label(axes.barh(engine, rate, color=colour), [labels[engine]], padding=3, color=colour)
    axes.set(xlim=(0, LABEL_ROOM * max(rates.values())), xticks=[])
    axes.yaxis.set_inverted(True)
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(left=False)


def draw(figures: dict[str, dict[str, dict[str, float]]], title: str) -> Figure:
    """Return a row of panels for each weight format, with a panel for each measure."""
    figure = new_figure(9, 0.6 + 0.3 * sum(map(len, figures.values())))
    figure.suptitle(title)
    heights = [len(results) for results in figures.values()]
    grid = figure.subplots(len(figures), len(MEASURES), sharey="row", squeeze=False, height_ratios=heights)
    for row, (quant, results) in zip(grid, figures.items(), strict=True):
        row[0].set_ylabel(quant, fontweight="bold")
        for axes, measure in zip(row, MEASURES, strict=True):
            draw_panel(axes, {engine: rates[measure] for engine, rates in results.items()})
    for axes, measure in zip(grid[0], MEASURES, strict=True):
        axes.set_title(measure.capitalize(), loc="left", fontsize="medium", fontweight="bold")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    parser.add_argument("--title", default="SmolLM2-360M on two Zen 3 cores, in tokens a second")
    args = parser.parse_args()
    save(draw(json.loads(args.figures.read_text()), args.title), args.chart)


if __name__ == "__main__":
    main()
