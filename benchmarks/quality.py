"""KL divergence of plans and peers from the unquantized model in ONNX Runtime. docs/quantization.md has the method."""

import argparse
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from peers import Peer, find_peers

from precast.cli.display import print_json, print_table
from precast.compiler.cache.entries import cache_folder, digest
from precast.compiler.evaluate.reference import GraphLogits
from precast.compiler.frontend.checkpoint.families import describe_checkpoint
from precast.compiler.frontend.model import Model, read_model
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.progress import Progress
from precast.compiler.source.find import find_source
from precast.quantize.divergence import divergence, log_softmax
from precast.runtime import Engine
from precast.runtime.plan.summary import summarize
from precast.runtime.system import hardware
from precast.runtime.text.tokenizer import Tokenizer

TEXT = Path(__file__).parent / "data/opticks.txt"  # from Newton's Opticks, public domain; never calibrate on it
CHUNKS = 8
LENGTH = 512
SCORED = LENGTH // 2  # the last tokens of each chunk

Chunks = list[list[int]]
Logits = NDArray[np.float32]


def reference_logits(model: Model, chunks: Chunks) -> Logits:
    """Return [chunks, SCORED, vocabulary]. It stays in the build cache, whichever version of Precast made it."""
    path = cache_folder() / "references" / f"{digest(model.source_files(), chunks)}.npy"
    if not path.exists():
        reference = GraphLogits(model.copy_graph().graph, chunks, "Running the reference", Progress(visible=False))
        scored = [logits for *_, logits in reference.slabs(1 - SCORED / LENGTH)]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.concatenate(scored).reshape(len(chunks), SCORED, -1))
    return np.load(path, mmap_mode="r")


def plan_logits(plan: str, chunks: Chunks) -> Iterator[Logits]:
    with Engine(plan, kv_cache_tokens=LENGTH) as engine:
        for chunk in chunks:
            yield engine.logits(chunk)[-SCORED:]


def peer_logits(peer: Peer, chunks: Chunks) -> Logits:
    lines = "".join(f"0 {LENGTH} {SCORED} {' '.join(map(str, chunk))}\n" for chunk in chunks)
    done = subprocess.run(
        peer.command(hardware.usable_cpus()), input=lines.encode(), stdout=subprocess.PIPE, check=True
    )
    return np.frombuffer(done.stdout, np.float32).reshape(len(chunks), SCORED, -1)


def compare(name: str, size: int, references: Logits, logits: Iterable[Logits]) -> dict:
    divergences = []
    agreements = []
    for expected, actual in zip(references, logits, strict=True):
        divergences.append(divergence(log_softmax(expected), log_softmax(actual)))
        agreements.append(expected.argmax(axis=-1) == actual.argmax(axis=-1))
    return {"name": name, "mib": size / 2**20, "kld": float(np.mean(divergences)), "top": float(np.mean(agreements))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the hub name or checkpoint that the plans were built from")
    parser.add_argument("plans", nargs="*")
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="also measure the peers that prepare.sh set up")
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--json", action="store_true", help="print rows for quality_chart.py")
    args = parser.parse_args()
    source = find_source(args.model, None, vet=describe_checkpoint, progress=False)
    tokens = Tokenizer(read_tokenizer_files(source.folder)).encode(args.text.read_text())
    chunks = [tokens[start : start + LENGTH] for start in range(0, CHUNKS * LENGTH, LENGTH)]
    if len(chunks[-1]) < LENGTH:
        parser.error(f"{args.text} has {len(tokens)} tokens, and {CHUNKS * LENGTH} are needed")
    references = reference_logits(read_model(source, LENGTH), chunks)
    rows = [
        compare(Path(plan).name, summarize(plan)["weight_bytes"], references, plan_logits(plan, chunks))
        for plan in args.plans
    ]
    for peer in find_peers(args.peers) if args.peers else ():
        rows.append(compare(peer.name, peer.size, references, peer_logits(peer, chunks)))
    if args.json:
        print_json(rows)
    else:
        cells = [(row["name"], f"{row['mib']:.1f}", f"{row['kld']:.3g}", f"{row['top']:.1%}") for row in rows]
        print_table([("weights", "MiB", "KLD", "same top token"), *cells])


if __name__ == "__main__":
    main()
