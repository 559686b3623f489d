"""Export tiny random models with the real exporters, into `exported/`. docs/onnx.md gives the two environments.

python make_exported.py optimum
python make_exported.py dynamo torchscript genai
python make_exported.py dynamo --model CHECKPOINT --output FOLDER     (one real model, not packed)
"""

import argparse
import lzma
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import onnx
import tiny
import torch
import transformers

SIZES = {"vocab_size": 259, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
COMMON = {**SIZES, "max_position_embeddings": 256, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
GATED = {**COMMON, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True}
LAYERS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {**GATED, "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **tiny.LLAMA3_ROPE}},
    "mistral": {**GATED, "sliding_window": 40, "tie_word_embeddings": False},
    "qwen2": GATED,
    "qwen3": GATED,
    "gemma2": {**GATED, **LAYERS, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": {**GATED, **LAYERS, "query_pre_attn_scalar": 9},
    "phi3": {**GATED, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 256},
    "gpt2": {**COMMON, "n_inner": 64},
    "bert": {**COMMON, "intermediate_size": 32, "num_hidden_layers": 1},
}

# By exporter and name: the model, and the exporter's options.
FILES = {
    "optimum": {
        "llama": ("llama", {}),
        "mistral": ("mistral", {}),
        "gpt2": ("gpt2", {}),
        "phi3": ("phi3", {}),
        "gemma3": ("gemma3_text", {}),
        "no-cache": ("llama", {"task": "text-generation"}),
        "encoder": ("bert", {"task": "fill-mask"}),
    },
    "dynamo": {
        "llama": ("llama", {}),
        "qwen3-opset23": ("qwen3", {"opset": 23}),
        "gemma2-eager": ("gemma2", {"attention": "eager"}),
        "qwen2-fp16": ("qwen2", {"dtype": "float16"}),
    },
    "torchscript": {"llama": ("llama", {}), "gpt2-opset14": ("gpt2", {"opset": 14, "attention": "eager"})},
    "genai": {
        "llama": ("llama", {}),
        "llama-int4": ("llama", {"precision": "int4"}),
        "llama-int8": ("llama", {"precision": "int8"}),
        "gemma2": ("gemma2", {}),
        "qwen2-int4-zeros": (
            "qwen2",
            {"precision": "int4", "extra": "is_symmetric=false block_size=64 shared_embeddings=false"},
        ),
        "mistral-qdq": ("mistral", {"precision": "int4", "extra": "use_qdq=true prune_lm_head=true"}),
        "llama-int4-cuda": ("llama", {"precision": "int4", "provider": "cuda"}),
        "qwen3-fp16": ("qwen3", {"precision": "fp16"}),
    },
}


def optimum(checkpoint, output, task="text-generation-with-past"):
    from optimum.exporters.onnx import main_export

    main_export(str(checkpoint), output, task=task, do_validation=False)


def genai(checkpoint, output, precision="fp32", extra="", provider="cpu"):
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", checkpoint, "-o", output]
    with tempfile.TemporaryDirectory() as cache:
        options = ["-e", provider, "-c", cache, "-p", precision, "--extra_options", "hf_token=false", *extra.split()]
        subprocess.run([*command, *options], check=True)


class WithPast(torch.nn.Module):
    """The cache as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def dynamo(checkpoint, output, opset=18, attention="sdpa", dtype="float32", traced=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype, attn_implementation=attention)
    with torch.no_grad():
        cache = model(torch.zeros(2, 5, dtype=int), past_key_values=transformers.DynamicCache()).past_key_values
    past = [x for layer in cache.layers for x in (layer.keys, layer.values)]
    example = torch.zeros(2, 3, dtype=int), torch.ones(2, 8, dtype=int), torch.arange(5, 8).repeat(2, 1), past
    parts = [f"{layer}.{kind}" for layer in range(len(cache.layers)) for kind in ("key", "value")]
    inputs = {"input_ids": {1: "tokens"}, "attention_mask": {1: "total"}, "position_ids": {1: "tokens"}}
    inputs |= {f"past_key_values.{part}": {2: "past"} for part in parts}
    outputs = {"logits": {1: "tokens"}} | {f"present.{part}": {2: "total"} for part in parts}
    if traced:
        shapes = {"dynamic_axes": {name: {0: "batch", **axes} for name, axes in (inputs | outputs).items()}}
    else:
        axes = [dict.fromkeys([0, *own], torch.export.Dim.DYNAMIC) for own in inputs.values()]
        shapes = {"dynamic_shapes": (*axes[:3], axes[3:])}
    output.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        WithPast(model).eval(),
        example,
        str(output / "model.onnx"),
        input_names=list(inputs),
        output_names=list(outputs),
        opset_version=opset,
        dynamo=not traced,
        **shapes,
    )
    model.config.save_pretrained(output)
    transformers.AutoTokenizer.from_pretrained(checkpoint).save_pretrained(output)


def torchscript(checkpoint, output, **options):
    dynamo(checkpoint, output, traced=True, **options)


def write_checkpoint(kind, folder):
    """Weights take few values, so that the files pack small. Like a real checkpoint's, they are bfloat16 numbers."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    for name, weight in model.named_parameters():
        around = 1.0 if weight.ndim == 1 and "bias" not in name and "gemma" not in kind else 0.0
        weight.data = (around + 0.1 * torch.randint(-2, 3, weight.shape)).bfloat16().float()
    model.save_pretrained(folder)
    for name, content in tiny.tokenizer_files().items():
        (folder / name).write_bytes(content)


def pack(path):
    """One file, without the stack traces that exporters leave on nodes."""
    model = onnx.load(path)
    for part in (model.graph, *model.graph.node, *model.graph.value_info):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    return lzma.compress(model.SerializeToString(), preset=9 | lzma.PRESET_EXTREME)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("exporters", nargs="+", choices=FILES)
    parser.add_argument("--only", nargs="+", help="names of files to make")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    for exporter in args.exporters:
        export = globals()[exporter]
        if args.model:
            export(args.model, args.output)
            continue
        for name in args.only or FILES[exporter]:
            kind, options = FILES[exporter][name]
            with tempfile.TemporaryDirectory() as scratch:
                write_checkpoint(kind, checkpoint := Path(scratch, "checkpoint"))
                export(checkpoint, output := Path(scratch, "output"), **options)
                packed = pack(output / "model.onnx")
            (Path(__file__).with_name("exported") / f"{exporter}-{name}.onnx.xz").write_bytes(packed)


if __name__ == "__main__":
    main()
