"""LoRA adapters for tiny models. `tests/references/make_adapters.py` has peft write each, and saves what it gives."""

import json
from dataclasses import dataclass, field

import families
import tiny
from oracles import saved

POSITIONS = [0, 7, 39]
TOKENS = tiny.TOKENS[:40]
ATTENTION = ["q_proj", "v_proj"]


@dataclass(frozen=True)
class Case:
    """A base model, and the arguments of `LoraConfig`."""

    base: str  # a family, or a variant of the tiny Llama
    options: dict = field(default_factory=dict)
    added_tokens: int = 0


TIED = "tied_wide_heads"
CASES = {
    "plain": Case("plain", {"target_modules": "all-linear"}),
    "rslora": Case("plain", {"target_modules": ATTENTION, "use_rslora": True, "layers_to_transform": [1]}),
    "patterns": Case(
        "plain",
        {
            "target_modules": r".*\.(q|v|down)_proj",
            "rank_pattern": {"v_proj": 2, "^model.layers.1.mlp.down_proj": 6},
            "alpha_pattern": {"layers.0.self_attn.q_proj": 20, "proj": 99, "q_proj": 1},
        },
    ),
    "high_ranks": Case(
        "plain", {"target_modules": [*ATTENTION, "up_proj"], "rank_pattern": {"q_proj": 70, "v_proj": 17}}
    ),
    "dora": Case("plain", {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
    "biases": Case(TIED, {"target_modules": ATTENTION, "bias": "all"}),
    "saved_modules": Case("plain", {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "added_tokens": Case(TIED, {"target_modules": ATTENTION}, added_tokens=3),
    "tied_embedding": Case(TIED, {"target_modules": ["embed_tokens"]}),
    "tied_head": Case(TIED, {"target_modules": ["lm_head"]}),
    "tied_both": Case(TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied_saved_embedding": Case(TIED, {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"]}),
    "kept_tied": Case(TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept_tied_saved": Case(
        TIED, {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    ),
    "gpt2": Case("gpt2", {"target_modules": ["c_attn", "c_proj", "wte", "lm_head"], "fan_in_fan_out": True}),
    "gpt2_layers": Case("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "gpt2_dora": Case("gpt2", {"target_modules": ["c_proj"], "use_dora": True}),
    "phi3": Case("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "qwen3_5": Case("qwen3_5_text", {"target_modules": "all-linear"}),
    "gemma3": Case("gemma3", {"target_modules": [*ATTENTION, "embed_tokens"]}),
}


def write_base(folder, name):
    base = CASES[name].base
    if base == "phi3":  # with a plain rope, so that only the adapter is tested
        tiny.edit_json(families.write_checkpoint(folder, base) / "config.json", rope_scaling=None)
        return folder
    if base in families.FAMILIES:
        return families.write_checkpoint(folder, base)
    return tiny.write_checkpoint(folder, tiny.VARIANTS[base][0])


def tensors(shapes):
    """Random values for the tensors that peft saved. Those that it saved equal, or transposed, stay so."""
    found = {}
    for name, (shape, source, transposed) in shapes.items():
        found[name] = tiny.random_tensor(f"adapter.{source}", shape[::-1] if transposed else shape)
        found[name] = found[name].T.copy() if transposed else found[name]
    return found


def write_adapter(folder, name, base=None, edit=lambda tensors: None, **changes):
    """The adapter's two files, with the config and the tensors' names as peft wrote them."""
    from safetensors.numpy import save_file

    reference = json.loads(saved("adapters")[f"{name}.files"].item())
    config = {**reference["config"], "base_model_name_or_path": base and str(base), **changes}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    edit(weights := tensors(reference["shapes"]))
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


def expected(name):
    return saved("adapters")[f"{name}.logits"]
