"""Save what transformers computes, for the tests to compare with.

Run it in an environment of its own: pip install torch==2.13.0 transformers && python tests/references/make.py
To save only some, name them: `llama`, `configs`, a family of `tests/support/families.py`, or a model of `oracles.REAL`.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))

import configs  # noqa: E402
import families  # noqa: E402
import tiny  # noqa: E402
from oracles import REAL, SMOL  # noqa: E402

SMOL_POSITIONS = [0, 7, 100, 255, 256, 700, 1001, 1100, 1199]
REAL_POSITIONS = [*range(0, 300, 13), 299]
LIKELIEST = 64
TEXT = (HERE.parents[1] / "benchmarks/data/opticks.txt").read_text()


def model_class(config):
    return AutoModelForImageTextToText if config.model_type in ("mistral3", "qwen3_5_moe") else AutoModelForCausalLM


def logits(model, tokens, positions=None):
    kind = model_class(AutoConfig.from_pretrained(model))
    loaded = kind.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    ids, places = torch.tensor([tokens]), positions and torch.tensor([positions])
    with torch.no_grad():
        return loaded(ids, attention_mask=torch.ones_like(ids), position_ids=places).logits[0].numpy()


def chat_ids(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(tiny.CONVERSATION, add_generation_prompt=True)["input_ids"]


def save_llama():
    saved = {}
    for name, (changes, _) in tiny.VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            saved[name] = logits(tiny.write_checkpoint(folder, changes), tiny.TOKENS).astype(np.float16)
            saved["chat_ids"] = chat_ids(folder)
    np.savez_compressed(HERE / "tiny.npz", **saved)

    tokens = AutoTokenizer.from_pretrained(SMOL)(TEXT).input_ids[:1200]
    rows = logits(SMOL, tokens)[SMOL_POSITIONS]
    rows = (rows - rows.max(axis=-1, keepdims=True)).astype(np.float16)  # finest where the probability is
    np.savez_compressed(
        HERE / "smol.npz", tokens=tokens, positions=SMOL_POSITIONS, logits=rows, chat_ids=chat_ids(SMOL)
    )


def save_family(family):
    """Also the names and shapes of its tensors, and its config in this version's spelling."""
    with tempfile.TemporaryDirectory() as temporary:
        blank, folder = Path(temporary) / "blank", Path(temporary) / "model"
        config = AutoConfig.for_model(**copy.deepcopy(families.config(family)))
        model_class(config).from_config(config).save_pretrained(blank)
        shapes = {name: tensor.shape for name, tensor in sorted(load_file(blank / "model.safetensors").items())}
        families.write_checkpoint(folder, family, families.tensors(family, shapes))
        (HERE / "families").mkdir(exist_ok=True)
        np.savez_compressed(
            HERE / f"families/{family}.npz",
            shapes=json.dumps(shapes).encode(),
            config=(blank / "config.json").read_bytes(),
            logits=logits(folder, tiny.TOKENS)[families.POSITIONS].astype(np.float16),
            short_logits=logits(folder, tiny.TOKENS[:40])[-1:].astype(np.float16),
        )


def save_configs():
    """The last token's logits for each odd config, Phi-3's at several lengths, and a Llama's at far positions."""
    saved = {}
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        for name, case in (configs.STRETCHED | configs.ODD).items():
            saved[name] = logits(configs.write_checkpoint(root / name, *case), configs.TOKENS)[-1:]
        phi3 = families.write_checkpoint(root / "phi3", "phi3")
        saved["longrope"] = np.stack([logits(phi3, tiny.TOKENS[:length])[-1] for length in configs.SHORT_LENGTHS])
        far = tiny.write_checkpoint(root / "far", configs.FAR)
        saved["far"] = logits(far, tiny.TOKENS[: len(configs.FAR_POSITIONS)], configs.FAR_POSITIONS)[-4:]
    np.savez_compressed(HERE / "configs.npz", **{name: x.astype(np.float16) for name, x in saved.items()})


def save_real(name):
    """The likeliest tokens at some positions of a text, with their log-probabilities."""
    tokens = AutoTokenizer.from_pretrained(REAL[name])(TEXT[:3000]).input_ids[:300]
    top = torch.from_numpy(logits(REAL[name], tokens)[REAL_POSITIONS]).log_softmax(-1).topk(LIKELIEST)
    arrays = {"likeliest": top.indices.int().numpy(), "logprobs": top.values.numpy()}
    np.savez_compressed(HERE / f"{name}.npz", tokens=tokens, positions=REAL_POSITIONS, **arrays)


def main():
    for name in sys.argv[1:] or ["llama", "configs", *families.FAMILIES, *REAL]:
        if name == "llama":
            save_llama()
        elif name == "configs":
            save_configs()
        else:
            (save_real if name in REAL else save_family)(name)


if __name__ == "__main__":
    main()
