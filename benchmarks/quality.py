"""KL divergence of plans from the unquantized model in ONNX Runtime. docs/quantization.md gives the method."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from precast.cli.display import print_json, print_table
from precast.compiler import export_model
from precast.runtime import Engine
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.summary import summarize
from precast.runtime.text.tokenizer import Tokenizer

TEXT = Path(__file__).parent / "data/opticks.txt"  # from Newton's Opticks, public domain; never calibrate on it
CHUNKS, LENGTH = 8, 512


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def reference_logits(model: str, chunks: list[list[int]]) -> list[NDArray[np.float32]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        session = onnxruntime.InferenceSession(export_model(model, Path(folder) / "onnx"))
        past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[2:]}
        feeds = [{"input_ids": [chunk], "position_ids": [list(range(LENGTH))], **past} for chunk in chunks]
        return [session.run(["logits"], feed)[0][0, LENGTH // 2 :].copy() for feed in feeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the hub name or checkpoint that the plans were built from")
    parser.add_argument("plans", nargs="+")
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--json", action="store_true", help="print rows for quality_chart.py")
    args = parser.parse_args()
    tokens = Tokenizer(Plan(args.plans[0]).tokenizer_files()).encode(args.text.read_text())
    chunks = [tokens[start : start + LENGTH] for start in range(0, CHUNKS * LENGTH, LENGTH)]
    references = reference_logits(args.model, chunks)
    rows = []
    for plan in args.plans:
        divergences, agreements = [], []
        with Engine(plan) as engine:
            for chunk, reference in zip(chunks, references, strict=True):
                expected, actual = log_softmax(reference), log_softmax(engine.logits(chunk)[LENGTH // 2 :])
                divergences.append((np.exp(expected) * (expected - actual)).sum(axis=-1))
                agreements.append(expected.argmax(axis=-1) == actual.argmax(axis=-1))
        size = summarize(plan)["weight_bytes"] / 2**20
        rows.append({"name": Path(plan).name, "mib": size, "kld": np.mean(divergences), "top": np.mean(agreements)})
    if args.json:
        print_json(rows)
    else:
        cells = [(row["name"], f"{row['mib']:.1f}", f"{row['kld']:.3g}", f"{row['top']:.1%}") for row in rows]
        print_table([("plan", "weights MiB", "KLD", "same top token"), *cells])


if __name__ == "__main__":
    main()
