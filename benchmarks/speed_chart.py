"""Draw the README's chart as SVG, from the figures that `speed.py --json` saved."""

import argparse
import json
from pathlib import Path

from svg import OURS, THEIRS, document, text

ENGINES = {
    "precast": "Precast",
    "openvino": "OpenVINO GenAI",
    "onnxruntime": "ONNX Runtime GenAI",
    "llama": "llama.cpp",
}
MEASURES = ("prefill", "decode", "16 at once")
WIDTH, LEFT, TOP, PANEL, LONGEST_BAR, ROW = 860, 190, 70, 222, 124, 20


def draw(figures: dict[str, dict[str, dict[str, float]]], title: str) -> str:
    parts, y = [text(14, 26, title)], TOP
    parts += [text(LEFT + i * PANEL, TOP - 14, measure.capitalize()) for i, measure in enumerate(MEASURES)]
    for quant, results in figures.items():
        engines = [engine for engine in ENGINES if engine in results]
        parts.append(text(14, y + 12, quant))
        for engine in engines:
            colour = OURS if engine == "precast" else THEIRS
            parts.append(text(LEFT - 10, y + 12, ENGINES[engine], "end", colour))
            for i, measure in enumerate(MEASURES):
                x, rates = LEFT + i * PANEL, {name: results[name][measure] for name in engines}
                length, label = round(LONGEST_BAR * rates[engine] / max(rates.values())), f"{rates[engine]:.0f}"
                if engine == "precast":
                    label += f" ({rates.pop(engine) / max(rates.values()):.2f}x)"
                parts.append(f'<rect x="{x}" y="{y}" width="{length}" height="{ROW - 5}" fill="{colour}"/>')
                parts.append(text(x + length + 5, y + 12, label, colour=colour))
            y += ROW
        y += ROW
    return document(WIDTH, y, parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path)
    parser.add_argument("--title", default="SmolLM2-360M on two Zen 5 cores, in tokens a second")
    args = parser.parse_args()
    args.chart.write_text(draw(json.loads(args.figures.read_text()), args.title))


if __name__ == "__main__":
    main()
