"""Make the tiny GGUF files with llama.cpp's converter and quantizer, and save what they should give.

    PYTHONPATH=llama.cpp:llama.cpp/gguf-py python tests/references/make_gguf.py llama.cpp/build/bin [NAME ...]

It needs torch, transformers, accelerate, gguf and sentencepiece, and the programs llama-quantize and llama-tokenize.
Logits are transformers': of the checkpoint that a file was converted from, or of the file itself if it is lossy.
Token ids are llama.cpp's. Given names from `MODELS`, it makes only those files, and needs neither program.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import conversion
import gguf
import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import tiny
from gguf_files import FOLDER, POSITIONS, TEMPLATE, TEXTS, TOKENS, rewrite

VOCABULARY = 352
SIZES = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 0.01},
    **{"rope_theta": 500.0, "tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None},
}
GEMMA = {**SIZES, "head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "query_pre_attn_scalar": 16}
GEMMA |= {"sliding_window": 24, "final_logit_softcapping": 6.0}
GRANITE = {**SIZES, "embedding_multiplier": 3.0, "attention_multiplier": 0.6, "residual_multiplier": 0.6}
GRANITE |= {"logits_scaling": 0.8}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
MINISTRAL = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA4 = {name: value for name, value in GEMMA.items() if name not in ("rope_theta", "query_pre_attn_scalar")}
GEMMA4 |= {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.2], "long_factor": [1.5, 9.0]}
DELTA_NET = {**SIZES, "num_hidden_layers": 2, "layer_types": ["linear_attention", FULL], "head_dim": 16}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_attention_heads": 2}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_key_value_heads": 1}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LFM2 = {**SIZES, "num_hidden_layers": 2, "layer_types": ["conv", FULL], "norm_eps": 0.01}
GRANITE_4 = {**GRANITE, "shared_intermediate_size": 64, "mamba_n_heads": 4, "mamba_d_state": 8}

# Each file: its model type, its pre-tokenizer (None for SentencePiece), and its config.
MODELS = {
    "llama": (
        "llama",
        "llama-bpe",
        {**SIZES, "rope_scaling": {"rope_type": "llama3", **tiny.LLAMA3_ROPE}, "attention_bias": True},
    ),
    "mistral": ("mistral", None, {**SIZES, "sliding_window": None, "head_dim": 16, "tie_word_embeddings": False}),
    "qwen2": ("qwen2", "qwen2", {**SIZES, "rope_scaling": {"type": "yarn", **tiny.YARN_ROPE, "factor": 4.0}}),
    "qwen3": ("qwen3", "qwen2", {**SIZES, "head_dim": 16}),
    "gemma2": (
        "gemma2",
        None,
        {
            **GEMMA,
            "num_hidden_layers": 2,
            "attn_logit_softcapping": 2.0,
            "rope_theta": 10000.0,
        },  # the converter drops it
    ),
    "gemma3": (
        "gemma3_text",
        None,
        {**GEMMA, "num_hidden_layers": 6, "rope_local_base_freq": 20.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": (
        "phi3",
        None,
        {**SIZES, "sliding_window": 90, "partial_rotary_factor": 0.5}
        | {"original_max_position_embeddings": 64, "rope_scaling": LONGROPE},
    ),
    "gemma4": (
        "gemma4_text",
        "gemma4",
        {**GEMMA4, "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "moe_intermediate_size": 32},
    ),
    "gemma4-moe": (
        "gemma4_text",
        "gemma4",
        {**GEMMA4, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0}
        | {"num_key_value_heads": 2, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
        | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "smollm3": ("smollm3", "smaug-bpe", {**SIZES, "num_hidden_layers": 4}),
    "mistral3": (
        "ministral3",
        "tekken",
        {**SIZES, "head_dim": 16}
        | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **tiny.YARN_ROPE, "factor": 4.0, **MINISTRAL}},
    ),
    "olmo2": (
        "olmo3",
        "dbrx",
        {**SIZES, "num_hidden_layers": 2, "sliding_window": 24, "layer_types": [SLIDING, FULL]}
        | {"rope_scaling": {"rope_type": "yarn", **tiny.YARN_ROPE, "factor": 4.0}},
    ),
    "granite": ("granite", "refact", GRANITE),
    "gpt2": (
        "gpt2",
        "gpt-2",
        {"vocab_size": VOCABULARY, "n_embd": 32, "n_head": 4, "n_layer": 1, "n_positions": 128, "n_ctx": 128}
        | {"bos_token_id": 1, "eos_token_id": 2},
    ),
    "mixtral": ("mixtral", None, {**SIZES, **EXPERTS}),
    "qwen3moe": (
        "qwen3_moe",
        "qwen2",
        {**SIZES, "intermediate_size": 48, "moe_intermediate_size": 32, "norm_topk_prob": True}
        | {"num_experts": 3, "num_experts_per_tok": 2},
    ),
    "qwen35": ("qwen3_5_text", "qwen35", DELTA_NET),
    "qwen35moe": ("qwen3_5_moe_text", "qwen35", {**DELTA_NET, **QWEN_EXPERTS, "shared_expert_intermediate_size": 32}),
    "qwen3next": ("qwen3_next", "qwen2", {**DELTA_NET, **QWEN_EXPERTS, "shared_expert_intermediate_size": 32}),
    "lfm2": ("lfm2", "lfm2", {**LFM2, "block_multiple_of": 32}),
    "lfm2moe": ("lfm2_moe", "lfm2", {**LFM2, **QWEN_EXPERTS, "num_dense_layers": 1}),
    "granitehybrid": (
        "granitemoehybrid",
        "dbrx",
        {**GRANITE_4, **EXPERTS, "num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "mamba_n_groups": 2},
    ),
    "granite4": (
        "granitemoehybrid",
        "dbrx",
        {**GRANITE_4, "layer_types": ["attention"], "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "gpt-oss": (
        "gpt_oss",
        "gpt-4o",
        {**SIZES, **EXPERTS, "head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
        | {"num_hidden_layers": 2, "sliding_window": 24, "tie_word_embeddings": False}
        | {"rope_scaling": {"rope_type": "yarn", **tiny.YARN_ROPE, "factor": 4.0, "truncate": False}},
    ),
    "deepseek2": (
        "deepseek_v3",
        "deepseek-v3",
        {**SIZES, "num_hidden_layers": 2, "num_attention_heads": 2, "first_k_dense_replace": 1, "q_lora_rank": 32}
        | {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 32}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 32}
        | {"rope_scaling": {"type": "yarn", **tiny.YARN_ROPE, "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "granitemoe": ("granitemoe", "refact", {**GRANITE, **EXPERTS}),
}
# The K-quants need rows of 256. Rows of 32 get the types that llama.cpp falls back to.
WIDE = {**SIZES, "hidden_size": 256, "head_dim": 8}
MIXED = {"attn_q": "q4_0", "attn_k": "q6_k", "attn_v": "q5_k", "attn_output": "q5_0"}
MIXED |= {"ffn_gate": "q4_k", "ffn_up": "q2_k", "ffn_down": "iq4_nl"}
PRE_TOKENIZERS = (
    *("gpt-2", "smollm", "starcoder", "refact", "qwen2", "deepseek-r1-qwen", "dbrx", "smaug-bpe"),
    *("llama-bpe", "llama3", "llama-v3", "tekken", "gpt-4o", "qwen35", "lfm2", "deepseek-v3", "glm4"),
)
SPECIALS = ["<unk>", "<s>", "</s>", "<|end|>", "<|endoftext|>"]


def write_byte_level(folder):
    """Its merges are learnt across the edges of words, so that cutting a text wrongly gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 4, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXTS[0][i : i + 2] for i in range(len(TEXTS[0]) - 1)] + ["the turn"] * 9, trainer)
    definition = json.loads(tokenizer.to_str())
    definition["model"]["vocab"]["Ġhelicopter"] = tokenizer.get_vocab_size()  # no merge leads to it
    (folder / "tokenizer.json").write_text(json.dumps(definition))


def write_sentencepiece(folder):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXTS[0], "the turn of the end"] * 9),
            model_writer=file,
            **{"model_type": "bpe", "vocab_size": VOCABULARY - 4, "byte_fallback": True, "minloglevel": 2},
            **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
            control_symbols=SPECIALS[3:],
        )


def write_gemma4(folder):
    """SentencePiece's spelling, with the merges listed."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    specials = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator([TEXTS[0], "the turn of the end"] * 9, trainer)
    definition = json.loads(tokenizer.to_str())
    del definition["added_tokens"][len(SPECIALS) :]
    (folder / "tokenizer.json").write_text(json.dumps(definition))


def random_weights(name, shape):
    """Matrices lie on Q8_0's grid, so that converting them loses nothing."""
    values = tiny.random_tensor(name.replace("ln_", "norm"), shape)
    if len(shape) == 1 or "conv1d" in name or "conv.conv" in name:
        return values
    if "kv_b_proj" in name:  # a part of it is transposed and kept in float16, so its scale is a power of two
        return np.c_[np.full(len(values), 127), np.rint(values[:, 1:] * 256).clip(-127, 127)].astype(np.float32) / 256
    by_input = ".c_" in name  # GPT-2's
    blocks = (values.T if by_input else values).reshape(-1, 32)
    scales = (np.abs(blocks).max(axis=1, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    rounded = np.rint(blocks / scales) * scales
    return rounded.reshape(shape[::-1]).T if by_input else rounded.reshape(shape)


def logits_of(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([TOKENS])).logits[0, POSITIONS].numpy()


def with_mxfp4_experts(folder):
    """Rewrite a checkpoint as gpt-oss is published, and return it as transformers dequantizes it."""
    path = folder / "model.safetensors"
    save_file(tiny.with_mxfp4_experts(load_file(path)), path)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).float()


def convert(path, model_type, pre, fields, file_type):
    """Returns the logits of the checkpoint."""
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, parameter in [*model.named_parameters(), *scalars]:
        parameter.data = torch.tensor(random_weights(name, tuple(parameter.shape)).copy())
    for name, buffer in model.named_buffers():
        if name.endswith(("expert_bias", "correction_bias")):
            buffer.data = torch.tensor(random_weights(name, tuple(buffer.shape)))
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(folder := Path(scratch))
        if model_type == "granitemoehybrid":  # the converter knows only transformers 4's names for its layers
            tiny.edit_json(folder / "config.json", layer_types=fields["layer_types"])
        if model_type == "gpt_oss":
            model = with_mxfp4_experts(folder)
        {None: write_sentencepiece, "gemma4": write_gemma4}.get(pre, write_byte_level)(folder)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        converter = conversion.get_model_class(type(model).__name__)
        converter.no_mtp = True  # the tiny models have no head that predicts further tokens
        name = f"tiny {model_type}"  # llama.cpp knows Phi-3's tokenizer by this
        converter = converter(folder, gguf.LlamaFileType[f"MOSTLY_{file_type}"], path, model_name=name)
        getattr(converter, "impl", converter).get_vocab_base_pre = lambda _: pre  # it knows only real vocabularies
        converter.write()
    return logits_of(model)


def tokenize(programs, path):
    command = [programs / "llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return [json.loads(subprocess.check_output(command, input=text.encode())) for text in TEXTS]


def main():
    programs = Path(sys.argv[1])
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[2:] or MODELS:
        np.save(FOLDER / f"{name}.npy", convert(FOLDER / f"{name}.gguf", *MODELS[name], "Q8_0"))
    if sys.argv[2:]:
        return
    with tempfile.TemporaryDirectory() as scratch:
        convert(wide := Path(scratch) / "wide.gguf", "llama", "smollm", WIDE, "F16")
        types = [word for name, kind in MIXED.items() for word in ("--tensor-type", f"{name}={kind}")]
        options = ["--token-embedding-type", "q4_0", *types]
        subprocess.run([programs / "llama-quantize", *options, wide, FOLDER / "mixed.gguf", "Q4_K_M"], check=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, gguf_file="mixed.gguf", dtype=torch.float32)
        np.save(FOLDER / "mixed.npy", logits_of(model))
        ids = {name: tokenize(programs, FOLDER / f"{name}.gguf") for name in ("mistral", "gemma2", "phi3")}
        for pre in PRE_TOKENIZERS:
            ids[pre] = tokenize(programs, rewrite("llama", Path(scratch) / "pre.gguf", {"tokenizer.ggml.pre": pre}))
    (FOLDER / "token_ids.json").write_text(json.dumps(ids) + "\n")


if __name__ == "__main__":
    main()
