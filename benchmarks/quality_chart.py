"""Draw size against KL divergence as SVG, from `quality.py --json`'s rows and the peers' recorded figures."""

import argparse
import json
import math
from pathlib import Path

from svg import OURS, THEIRS, document, text

PEERS = Path(__file__).parent / "data/peer_quality.json"
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 480, 70, 730, 50, 420
SIZES = range(175, 426, 25)
DIVERGENCES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4)


def across(size: float) -> float:
    return round(LEFT + (RIGHT - LEFT) * (size - SIZES[0]) / (SIZES[-1] - SIZES[0]), 1)


def down(kld: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * math.log(kld / DIVERGENCES[0], DIVERGENCES[-1] / DIVERGENCES[0]), 1)


def draw(ours: list[dict], peers: list[dict]) -> str:
    parts = [text(LEFT, 28, "SmolLM2-360M-Instruct: KL divergence from the unquantized model (lower is better)")]
    parts.append(text((LEFT + RIGHT) / 2, BOTTOM + 44, "weights, MiB", "middle"))
    for size in SIZES:
        parts.append(f'<path d="M{across(size)} {TOP}V{BOTTOM}" stroke="#eee"/>')
        parts.append(text(across(size), BOTTOM + 20, size, "middle"))
    for kld in DIVERGENCES:
        parts.append(f'<path d="M{LEFT} {down(kld)}H{RIGHT}" stroke="#eee"/>')
        parts.append(text(LEFT - 8, down(kld) + 4, kld, "end"))
    labelled = -math.inf  # labels go down the page in order, each clear of the last
    points = [(row, OURS, "Precast ") for row in ours] + [(row, THEIRS, "") for row in peers]
    for row, colour, prefix in sorted(points, key=lambda point: -point[0]["kld"]):
        x, y = across(row["mib"]), down(row["kld"])
        labelled = max(y + 4, labelled + 13)
        parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>')
        parts.append(text(x + 9, labelled, prefix + row["name"], colour=colour))
    return document(WIDTH, HEIGHT, parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="what quality.py --json printed")
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    args.chart.write_text(draw(json.loads(args.rows.read_text()), json.loads(PEERS.read_text())["rows"]))


if __name__ == "__main__":
    main()
