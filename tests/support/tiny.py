"""Tiny random checkpoints and tokenizers, made from a seed so that no weights need to be committed."""

import json
import zlib
from pathlib import Path

import numpy as np

# The sizes are awkward on purpose: no matrix side is a multiple of a group or a panel.
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 259,
    "hidden_size": 72,
    "intermediate_size": 172,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN_ROPE = {"factor": 16.0, "original_max_position_embeddings": 64}

# Each variant: what it changes in the config, and the change that turns its feature off again.
VARIANTS = {
    "plain": ({}, {"rope_theta": 10000.0}),
    "llama3": ({"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}}, {"rope_scaling": None}),
    "yarn": ({"rope_scaling": {"type": "yarn", **YARN_ROPE}}, {"rope_scaling": None}),
    "linear": ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {"rope_scaling": None}),
    "tied_wide_heads": (
        {"tie_word_embeddings": True, "head_dim": 40, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1},
        {"rms_norm_eps": 1e-5},
    ),
    "gelu": ({"hidden_act": "gelu", "num_key_value_heads": 6}, {"hidden_act": "silu"}),
    "tanh_gelu": ({"hidden_act": "gelu_pytorch_tanh", "num_key_value_heads": 1}, {"hidden_act": "relu"}),
}
# Quantizing libraries want whole groups.
EVEN = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
TOKENS = np.random.RandomState(0).randint(0, 256, 200).tolist()
SPECIALS = ["<s>", "</s>", "<|end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n[{{ message.role }}]{{ message.content | trim }}<|end|>\n"
    "{% endfor %}\n{% if add_generation_prompt %}[assistant]{% endif %}"
)
CONVERSATION = [{"role": "system", "content": "Be brief. "}, {"role": "user", "content": "Où est 🦜?"}]


def shapes(config):
    width, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", width // heads)
    queries, keys = heads * head_dim, config["num_key_value_heads"] * head_dim
    found = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        found["lm_head.weight"] = (config["vocab_size"], width)
    matrices = {
        "self_attn": {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)},
        "mlp": {"gate": (mlp, width), "up": (mlp, width), "down": (width, mlp)},
    }
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        found |= {f"{layer}.{norm}_layernorm.weight": (width,) for norm in ("input", "post_attention")}
        for block, own in matrices.items():
            for name, shape in own.items():
                found[f"{layer}.{block}.{name}_proj.weight"] = shape
                if config.get("mlp_bias" if block == "mlp" else "attention_bias"):
                    found[f"{layer}.{block}.{name}_proj.bias"] = shape[:1]
    return found


def random_tensor(name, shape, seed=0):
    """Large enough that every part of the model shows in its logits."""
    values = np.random.RandomState(zlib.crc32(name.encode()) + seed).normal(size=shape)
    if name.endswith("A_log"):  # some heads remember for tens of tokens
        return (1.5 * values - 2).astype(np.float32)
    if name.endswith(("conv1d.weight", "conv.conv.weight")):
        return (0.5 * values).astype(np.float32)
    scales = ("norm" in name or "ln_" in name) and "bias" not in name
    scales = scales or name.endswith(("layer_scalar", "router.scale", "per_expert_scale"))
    return (1 + 0.3 * values if scales else 0.15 * values).astype(np.float32)


def with_mxfp4_experts(weights):
    """gpt-oss's tensors, with random blocks and scales in place of each stack of experts."""
    kept = {name: tensor for name, tensor in weights.items() if not name.endswith("_proj")}
    for name in weights.keys() - kept.keys():
        experts, inputs, outputs = weights[name].shape
        random = np.random.RandomState(zlib.crc32(name.encode()))
        kept[f"{name}_blocks"] = random.randint(0, 256, (experts, outputs, inputs // 32, 16)).astype(np.uint8)
        kept[f"{name}_scales"] = random.randint(121, 125, (experts, outputs, inputs // 32)).astype(np.uint8)
    return kept


def tensors(config, seed=0):
    return {name: random_tensor(name, shape, seed) for name, shape in shapes(config).items()}


def write_checkpoint(folder, changes=(), *, weights=None, shards=1):
    from safetensors.numpy import save_file

    folder, config = Path(folder), {**LLAMA, **dict(changes)}
    folder.mkdir(parents=True, exist_ok=True)
    weights = tensors(config) if weights is None else weights
    (folder / "config.json").write_text(json.dumps(config))
    files = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        save_file({name: weights[name] for name in weights if places[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    for name, content in tokenizer_files().items():
        (folder / name).write_bytes(content)
    return folder


def write_hollow_checkpoint(folder, changes):
    """All zeros, in a sparse file. Returns the size of the weights."""
    write_checkpoint(folder, changes, weights={})
    header, end = {}, 0
    for name, shape in shapes({**LLAMA, **changes}).items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [end, end := end + 4 * int(np.prod(shape))]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return end


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def _definition(vocabulary, merges, **parts):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    first = len(vocabulary)
    start = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return json.dumps(
        {
            "version": "1.0",
            "truncation": {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0},
            "added_tokens": [{"id": first + i, "content": text, **flags} for i, text in enumerate(SPECIALS)],
            "post_processor": {
                "type": "TemplateProcessing",
                "single": start,
                "pair": [*start, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [first], "tokens": ["<s>"]}},
            },
            "model": {
                "type": "BPE",
                "vocab": {token: i for i, token in enumerate(vocabulary)},
                "merges": merges,
                "byte_fallback": "normalizer" in parts,
            },
            **parts,
        }
    ).encode()


def tokenizer_files():
    """Token i is byte i. The template writes the start token, and only the generation config lists both end tokens."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    return {
        "tokenizer.json": _definition(letters, [], pre_tokenizer=byte_level, decoder=byte_level),
        "tokenizer_config.json": json.dumps({**config, "chat_template": TEMPLATE}).encode(),
        "generation_config.json": json.dumps({"eos_token_id": [257, 258]}).encode(),
    }


def sentencepiece_files():
    """In the style of Llama 2: ▁ for a space, a space before the text, and bytes for what is not in the vocabulary."""
    merges = [["▁", "h"], ["e", "l"], ["▁h", "el"], ["l", "o"], ["▁", "w"], ["o", "r"], ["l", "d"], ["▁", "▁"]]
    vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁helowrd", *map("".join, merges)]
    to_marks = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    to_spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    definition = _definition(
        vocabulary,
        merges,
        normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, to_marks]},
        decoder={"type": "Sequence", "decoders": [to_spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
    )
    return {"tokenizer.json": definition}
