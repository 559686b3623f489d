"""Draw size against KL divergence, from `quality.py --json`'s rows."""

import argparse
import json
import math
from pathlib import Path

from charts import OURS, THEIRS, new_figure, save
from matplotlib.figure import Figure
from peers import ENGINES

TITLE = "SmolLM2-360M-Instruct: KL divergence from the unquantized model (lower is better)"
SIZES = (175, 725)
DIVERGENCES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4)
LINE_HEIGHT = 1.2  # of a label, as a ratio of divergences
LABEL_OFFSET = 6  # in MiB


def draw(rows: list[dict]) -> Figure:
    """Return a labelled point for each row."""
    figure = new_figure(8, 5)
    axes = figure.subplots()
    axes.set(title=TITLE, xlabel="Weights, MiB", ylabel="KL divergence", yscale="log", xlim=SIZES)
    axes.set_ylim(DIVERGENCES[0], DIVERGENCES[-1])
    axes.set_yticks(DIVERGENCES, list(map(str, DIVERGENCES)))
    axes.minorticks_off()
    axes.grid(color="#eee")
    label_at = math.inf  # labels go down the page in order, each clear of the last
    for row in sorted(rows, key=lambda row: -row["kld"]):
        colour, prefix = (THEIRS, "") if row["name"].startswith(tuple(ENGINES.values())) else (OURS, "Precast ")
        label_at = min(row["kld"], label_at / LINE_HEIGHT)
        axes.plot(row["mib"], row["kld"], "o", color=colour, markersize=5)
        axes.text(row["mib"] + LABEL_OFFSET, label_at, prefix + row["name"], color=colour, va="center")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="what quality.py --json printed")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    save(draw(json.loads(args.rows.read_text())), args.chart)


if __name__ == "__main__":
    main()
