"""Save what peft writes for each case of `tests/support/adapters.py`, and the logits that it gives on loading that.

Run it in an environment of its own, after `pip install torch==2.13.0 transformers peft`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))

import adapters  # noqa: E402


def load(folder, added_tokens=0):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if added_tokens:
        model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([adapters.TOKENS])).logits[0, adapters.POSITIONS].numpy()


def describe(tensors):
    """Each tensor's shape, the first tensor with its values, and whether it is that one transposed."""
    return {
        name: next(
            (tensor.shape, other, transposed)
            for other in sorted(tensors)
            for transposed in (False, True)
            if np.array_equal(tensors[other], tensor.T if transposed else tensor)
        )
        for name, tensor in sorted(tensors.items())
    }


def make(name, case, folder):
    base, adapter = adapters.write_base(folder / "base", name), folder / "adapter"
    config = LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **case.options)
    model = get_peft_model(load(base, case.added_tokens), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)  # stands for training, after which only tied tensors are equal
    model.save_pretrained(adapter)
    shapes = describe(load_file(adapter / "adapter_model.safetensors"))
    save_file(adapters.tensors(shapes), adapter / "adapter_model.safetensors", {"format": "pt"})
    rows = logits(PeftModel.from_pretrained(load(base, case.added_tokens), adapter))
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    files = json.dumps({"config": config, "shapes": shapes}).encode()
    return {f"{name}.files": files, f"{name}.logits": rows.astype(np.float16)}


def main():
    saved = {}
    for name, case in adapters.CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            saved |= make(name, case, Path(folder))
    np.savez_compressed(HERE / "adapters.npz", **saved)


if __name__ == "__main__":
    main()
