"""Configs as they are found in the wild. `tests/references/make.py configs` saves what transformers makes of each."""

import json

import families
import numpy as np
import tiny

TOKENS = (tiny.TOKENS * 2)[:256]
SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA3_ROPES = {FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}, SLIDING: {"rope_theta": 20.0}}
GEMMA3_SAVED = {"rope_theta": None, "rope_scaling": None, "rope_local_base_freq": None}
GEMMA3_SAVED |= {"rope_parameters": {**GEMMA3_ROPES, "rope_type": "default", "rope_theta": None}}

# Each case: its family, and what it changes in that family's config. None removes a field.
STRETCHED = {
    name: ("llama", {"max_position_embeddings": 64, "rope_scaling": rope})
    for name, rope in {
        "yarn": YARN,
        "yarn-of-the-stated-length": {"type": "yarn", "factor": 4.0},
        "linear": {"rope_type": "linear", "factor": 4.0},
        "llama3": {"rope_type": "llama3", **tiny.LLAMA3_ROPE, "factor": 4.0},
    }.items()
} | {"yarn-with-a-window": ("mistral", {"max_position_embeddings": 64, "rope_scaling": YARN, "sliding_window": 90})}
ODD = {
    "mistral-layer-types": ("mistral", {"layer_types": [FULL, SLIDING], "head_dim": 12}),
    "ministral": ("mistral", {"layer_types": [SLIDING, FULL], "head_dim": 12, "model_type": "ministral"}),
    "mixtral-layer-types": ("mixtral", {"layer_types": [FULL, SLIDING]}),
    "llama-leftover-window": ("llama", {"sliding_window": 24, "use_sliding_window": True, "max_window_layers": 0}),
    "granite-layer-types": ("granite", {"layer_types": [FULL, FULL]}),
    "qwen2-window-of-zero": ("qwen2", {"use_sliding_window": False, "sliding_window": 0}),
    "qwen3-moe-layer-types": ("qwen3_moe", {"layer_types": [FULL, FULL]}),
    "attn-factor": ("llama", {"rope_scaling": {**YARN, "attn_factor": 0.5, "extrapolation_factor": 1.0}}),
    "yarn-zeros": ("llama", {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0, "beta_fast": 0}}),
    "another-types-settings": ("llama", {"rope_scaling": {"rope_type": "default", "factor": 8.0, "beta_fast": 32}}),
    "original-length-outside": ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 16}),
    "both-spellings": (
        "llama",
        {"rope_parameters": {**YARN, "beta_fast": 2.0}, "rope_scaling": {"type": "yarn", "factor": 2.0}},
    ),
    "gemma3-all-sliding": ("gemma3_text", {**GEMMA3_SAVED, "layer_types": [SLIDING, SLIDING]}),
    "gemma3-all-full": ("gemma3_text", {**GEMMA3_SAVED, "layer_types": [FULL, FULL]}),
    "gemma3-one-rope": (
        "gemma3_text",
        {**GEMMA3_SAVED, "layer_types": [FULL, FULL], "rope_parameters": {"rope_theta": 5.0}},
    ),
    "gemma3-images-cap": (
        "gemma3",
        {"text_config": {**families.config("gemma3_text"), "final_logit_softcapping": 2.0}},
    ),
    "gpt2-heads-by-llamas-name": ("gpt2", {"num_attention_heads": 3}),
}
SHORT_LENGTHS = [2, 17, 40, 63, 64]  # within the original length of the Phi-3 in `families`
FAR = {"max_position_embeddings": 1 << 20, "head_dim": 128, "rope_theta": 1e7}
FAR_POSITIONS = np.linspace(0, (1 << 20) - 1, 64).astype(int).tolist()


def write_checkpoint(folder, family, changes):
    config = tiny.LLAMA if family == "llama" else families.config(family)
    folder = tiny.write_checkpoint(folder) if family == "llama" else families.write_checkpoint(folder, family)
    kept = {name: value for name, value in (config | changes).items() if changes.get(name, name) is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder
