"""What the manual's charts share: their colours, and a file that changes only when the figures do."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

OURS = "#c2410c"
THEIRS = "#475569"
STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],  # which comes with matplotlib, so the layout is the same anywhere
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "precast",  # or else ids are random
}


def new_figure(width: float, height: float) -> Figure:
    """Return a figure of this size in inches. It is white, so that it reads on a dark page too."""
    matplotlib.rcdefaults()  # not the user's own matplotlibrc
    matplotlib.rcParams.update(STYLE)
    return Figure(figsize=(width, height), layout="constrained", facecolor="white")


def save(figure: Figure, path: Path) -> None:
    """Write the figure in the format of the path's suffix, with no date or version in an SVG."""
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
