"""Embed 1,000 texts of mixed length with Precast, ONNX Runtime and OpenVINO, all as int8, taking turns.

FOLDER has the peers' environments, as `prepare.sh` makes them. docs/embeddings.md has the method.
"""

import argparse
import json
import math
import os
import random
import subprocess
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from precast.cli.display import print_table
from precast.compiler import compile_model
from precast.runtime import Engine
from precast.runtime.plan.folder import Plan
from precast.runtime.system import hardware
from precast.runtime.text.tokenizer import Tokenizer

HERE = Path(__file__).parent
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EXPORTED = "Xenova/all-MiniLM-L6-v2"  # the same weights as ONNX
PEERS = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
WORDS = (4, 180)  # from a query to a passage that nearly fills the model, evenly in the logarithm
SETTLE_SECONDS = 0.3  # lets the last engine's threads stop spinning


def make_texts(count: int) -> list[str]:
    words = (HERE / "data/opticks.txt").read_text(encoding="utf-8").split()
    chance = random.Random(0)
    lengths = [round(math.exp(chance.uniform(*map(math.log, WORDS)))) for _ in range(count)]
    return [" ".join(words[(start := chance.randrange(len(words) - length)) : start + length]) for length in lengths]


class Peer:
    """A process of `embedding_peer.py`, which has quantized the model and chosen its best batch size."""

    def __init__(self, name: str, folder: Path, work: Path, threads: int) -> None:
        exported = hf_hub_download(EXPORTED, "onnx/model.onnx")
        command = [folder / f"env-{name}/bin/python", HERE / "embedding_peer.py", name, exported, work, str(threads)]
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": ""}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        self.batch_size = int(self._answer()[0])

    def time(self) -> list[float]:
        print(file=self.process.stdin, flush=True)
        return [float(seconds) for seconds in self._answer()]

    def _answer(self) -> list[str]:
        assert self.process.stdout
        return next(line for line in self.process.stdout if line.startswith("= ")).split()[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=hardware.usable_cpus())
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    work = options.folder / "embedding"
    plan = compile_model(MODEL, work / "precast-int8", quant="int8", evaluate=False)
    texts = make_texts(options.texts)
    tokens = [x.tokens for x in Tokenizer(Plan(plan).tokenizer_files()).encode_batch([*texts])]
    (work / "tokens.json").write_text(json.dumps(tokens))
    peers = {label: Peer(name, options.folder, work, options.threads) for label, name in PEERS.items()}
    times: dict[str, list[list[float]]] = {label: [] for label in ("Precast", *peers)}
    with Engine(plan, threads=options.threads) as engine:
        engine.embed(texts[:32])
        for _ in range(options.rounds):
            time.sleep(SETTLE_SECONDS)
            started = time.perf_counter(), time.process_time()
            np.save(work / "precast.npy", engine.embed(texts))
            times["Precast"].append([time.perf_counter() - started[0], time.process_time() - started[1]])
            for label, peer in peers.items():
                time.sleep(SETTLE_SECONDS)
                times[label].append(peer.time())
    for peer in peers.values():
        peer.process.communicate()

    reference = np.load(work / "float32.npy")  # of the first texts, from ONNX Runtime
    best = {label: np.min(own, axis=0) for label, own in times.items()}
    rows = [["", "batch", "texts/s", "CPU seconds", "mean cosine", "lowest"]]
    for label, (seconds, cpu_seconds) in best.items():
        cosines = (np.load(work / f"{PEERS.get(label, 'precast')}.npy")[: len(reference)] * reference).sum(axis=1)
        batch = str(peers[label].batch_size) if label in peers else "packed"
        rows.append([label, batch, f"{len(texts) / seconds:.1f}", f"{cpu_seconds:.2f}"])
        rows[-1] += [f"{cosines.mean():.5f}", f"{cosines.min():.5f}"]
    print(f"{len(texts):,} texts, {sum(map(len, tokens)):,} tokens, {options.threads} threads")
    print_table(rows)
    ratio = min(best[label][0] for label in peers) / best["Precast"][0]
    print(f"Precast has {ratio:.2f} times the speed of the faster peer.")


if __name__ == "__main__":
    main()
