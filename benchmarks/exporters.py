"""Plans from other exporters' files: how close to ONNX Runtime on the file, and how fast beside our own export."""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from exported import original_logits
from oracles import SMOL, divergence

from precast.cli.display import print_table
from precast.compiler import compile_model
from precast.compiler.evaluate.texts import Text
from precast.runtime import Engine, SamplingParams
from precast.runtime.plan.folder import Plan
from precast.runtime.text.tokenizer import Tokenizer

PROMPT, REPLY = 256, 64


def accuracy(file: Path, plan: Path) -> list[str]:
    """Return the mean and largest KL divergence over the start of the built-in text."""
    tokens = Tokenizer(Plan(plan).tokenizer_files()).encode(Text.builtin().content)[:PROMPT]
    expected = original_logits(file, tokens)
    with Engine(plan) as engine:
        found = divergence(expected, engine.logits(tokens)[-len(expected) :])
    return [f"{found.mean():.1e}", f"{found.max():.1e}"]


def speed(plan: Path, own: Path, rounds: int) -> list[str]:
    """Return prefill and decode speed as ratios to `own`'s. The two take turns, and each one's best time counts."""

    def seconds(engine: Engine, length: int, new_tokens: int) -> float:
        start = time.perf_counter()
        params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
        engine.generate([list(range(100, 100 + length))], params)
        return time.perf_counter() - start

    ratios = []
    with Engine(plan, prefix_cache=False) as theirs, Engine(own, prefix_cache=False) as ours:
        for work in ((PROMPT, 1), (1, REPLY)):
            times = [(seconds(ours, *work), seconds(theirs, *work)) for _ in range(rounds)]
            ratios.append(f"{min(x for x, _ in times) / min(x for _, x in times):.2f}x")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="each with a model.onnx; names end -int4 or -int8 if so")
    parser.add_argument("--model", default=SMOL, help="the checkpoint that they were exported from")
    parser.add_argument("--plans", type=Path, default=Path("artifacts/exporters"))
    parser.add_argument("--only", choices=["accuracy", "speed"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = [["", "mean KLD", "largest", "prefill", "decode"]]
    for folder in args.folders:
        quant = folder.name[-4:] if folder.name.endswith(("-int4", "-int8")) else "none"
        plan = compile_model(folder, args.plans / folder.name, quant=quant, evaluate=False, progress=True)
        own = compile_model(args.model, args.plans / f"own-{quant}", quant=quant, evaluate=False, progress=True)
        row = [folder.name, *(["", ""] if args.only == "speed" else accuracy(folder / "model.onnx", plan))]
        rows.append(row + (["", ""] if args.only == "accuracy" else speed(plan, own, args.rounds)))
    print_table(rows)


if __name__ == "__main__":
    main()
