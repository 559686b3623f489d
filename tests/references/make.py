"""Save what transformers computes, for the tests to compare with.

Run it in an environment of its own: pip install torch==2.13.0 transformers && python tests/references/make.py
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))

import tiny  # noqa: E402
from oracles import SMOL  # noqa: E402

SMOL_POSITIONS = [0, 7, 100, 255, 256, 700, 1001, 1100, 1199]


def logits(model, tokens):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return loaded(torch.tensor([tokens])).logits[0].numpy()


def chat_ids(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(tiny.CONVERSATION, add_generation_prompt=True)["input_ids"]


def main():
    saved = {}
    for name, (changes, _) in tiny.VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            saved[name] = logits(tiny.write_checkpoint(folder, changes), tiny.TOKENS).astype(np.float16)
            saved["chat_ids"] = chat_ids(folder)
    np.savez_compressed(HERE / "tiny.npz", **saved)

    text = (HERE.parents[1] / "benchmarks/data/opticks.txt").read_text()
    tokens = AutoTokenizer.from_pretrained(SMOL)(text).input_ids[:1200]
    rows = logits(SMOL, tokens)[SMOL_POSITIONS]
    rows = (rows - rows.max(axis=-1, keepdims=True)).astype(np.float16)  # finest where the probability is
    np.savez_compressed(
        HERE / "smol.npz", tokens=tokens, positions=SMOL_POSITIONS, logits=rows, chat_ids=chat_ids(SMOL)
    )


if __name__ == "__main__":
    main()
