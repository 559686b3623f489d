"""Prepare random weights at a real model's shapes, for `speed.py` to time in Precast and in llama.cpp.

    python benchmarks/shapes.py gemma-4-e2b FOLDER LLAMA_CPP
    python benchmarks/speed.py FOLDER --quant int4 --workloads prefill decode

LLAMA_CPP is llama.cpp's source folder, with a -DGGML_NATIVE=ON build in its `build` folder. The weights are written
as a GGUF file with the types that llama-quantize gives a Q4_0 model, and Precast compiles that file with --quant int4,
which gives each matrix the format that it would get from a checkpoint. No weights are downloaded.
"""

import argparse
import subprocess
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from precast.compiler import compile_model

Tensor = tuple[str, tuple[int, ...], Type | float]  # a number in the type's place is the value of every element
Model = tuple[str, dict[str, object], list[Tensor]]  # the architecture, its metadata and its tensors

DISTINCT_BLOCKS = 1 << 16  # they repeat, since no kernel's speed depends on its weights
SCALES = {Type.Q4_0: (0, 0.005), Type.Q8_0: (0, 0.0003), Type.Q6_K: (208, 0.00002)}  # its offset in a block, and size


def gemma_4_e2b(num_layers: int = 35) -> Model:
    """Every fifth layer has no window, and four layers in seven read an earlier layer's cache."""
    hidden, vocab, per_layer = 1536, 262144, 256
    slides = [(layer + 1) % 5 > 0 for layer in range(num_layers)]
    first_shared = max(5, round(num_layers * 3 / 35) * 5)
    mlp_sizes = [6144 if layer < first_shared else 12288 for layer in range(num_layers)]
    metadata = {
        **{"block_count": num_layers, "embedding_length": hidden, "feed_forward_length": mlp_sizes},
        **{"attention.head_count": 8, "attention.head_count_kv": 1, "final_logit_softcapping": 30.0},
        **{"attention.sliding_window": 512, "attention.sliding_window_pattern": slides},
        **{"attention.shared_kv_layers": num_layers - first_shared, "embedding_length_per_layer_input": per_layer},
        **{"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4},
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata |= {key: 512, f"{key}_swa": 256}

    def layer_tensors(layer: int) -> Iterator[Tensor]:
        head_dim = 256 if slides[layer] else 512
        for norm in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"):
            yield f"{norm}.weight", (hidden,), 1.0
        yield from mlp_tensors(hidden, mlp_sizes[layer])
        yield "attn_q.weight", (8 * head_dim, hidden), Type.Q4_0
        yield "attn_q_norm.weight", (head_dim,), 0.1
        yield "attn_output.weight", (hidden, 8 * head_dim), Type.Q4_0
        if layer < first_shared:
            yield from kv_tensors(hidden, 1, head_dim)
        yield "inp_gate.weight", (per_layer, hidden), Type.Q4_0
        yield "proj.weight", (hidden, per_layer), Type.Q4_0
        yield "layer_output_scale.weight", (1,), 0.9

    tensors: list[Tensor] = [
        ("token_embd.weight", (vocab, hidden), Type.Q6_K),
        ("output_norm.weight", (hidden,), 1.0),
        ("rope_freqs.weight", (256,), 1.0),
        # A token reads one row of this table, so its type changes no speed. Q8_0 is the quickest to compile.
        ("per_layer_token_embd.weight", (vocab, num_layers * per_layer), Type.Q8_0),
        ("per_layer_model_proj.weight", (num_layers * per_layer, hidden), Type.F16),
        ("per_layer_proj_norm.weight", (per_layer,), 1.0),
    ]
    tensors += [(f"blk.{i}.{name}", *rest) for i in range(num_layers) for name, *rest in layer_tensors(i)]
    return "gemma4", metadata, tensors


def qwen3_5_0_8b(num_layers: int = 24) -> Model:
    """Three layers in four are Gated DeltaNet, and the fourth is gated attention."""
    hidden, vocab, mlp_size, heads, inner = 1024, 248320, 3584, 16, 2048
    metadata = {
        **{"block_count": num_layers, "embedding_length": hidden, "feed_forward_length": mlp_size},
        **{"attention.head_count": 8, "attention.head_count_kv": 2, "full_attention_interval": 4},
        **{"attention.key_length": 256, "attention.value_length": 256},
        **{"rope.freq_base": 1e7, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]},
        **{"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.inner_size": inner},
        **{"ssm.group_count": heads, "ssm.time_step_rank": heads},
    }

    def layer_tensors(layer: int) -> Iterator[Tensor]:
        yield "attn_norm.weight", (hidden,), 1.0
        yield "post_attention_norm.weight", (hidden,), 1.0
        yield from mlp_tensors(hidden, mlp_size)
        if (layer + 1) % 4 == 0:
            yield "attn_q.weight", (2 * 8 * 256, hidden), Type.Q4_0
            yield "attn_q_norm.weight", (256,), 1.0
            yield from kv_tensors(hidden, 2, 256)
            yield "attn_output.weight", (hidden, 8 * 256), Type.Q4_0
            return
        yield "attn_qkv.weight", (3 * inner, hidden), Type.Q4_0
        yield "attn_gate.weight", (inner, hidden), Type.Q4_0
        yield "ssm_conv1d.weight", (3 * inner, 4), 0.25
        yield "ssm_alpha.weight", (heads, hidden), Type.Q4_0
        yield "ssm_beta.weight", (heads, hidden), Type.Q4_0
        yield "ssm_a", (heads,), -0.1
        yield "ssm_dt.bias", (heads,), 0.0
        yield "ssm_norm.weight", (128,), 1.0
        yield "ssm_out.weight", (hidden, inner), Type.Q4_0

    tensors: list[Tensor] = [("token_embd.weight", (vocab, hidden), Type.Q6_K), ("output_norm.weight", (hidden,), 1.0)]
    tensors += [(f"blk.{i}.{name}", *rest) for i in range(num_layers) for name, *rest in layer_tensors(i)]
    return "qwen35", metadata, tensors


MODELS = {"gemma-4-e2b": (gemma_4_e2b, 5), "qwen3.5-0.8b": (qwen3_5_0_8b, 4)}
"""Each model, and the number of layers after which its pattern repeats."""


def mlp_tensors(hidden: int, size: int) -> Iterator[Tensor]:
    yield "ffn_gate.weight", (size, hidden), Type.Q4_0
    yield "ffn_up.weight", (size, hidden), Type.Q4_0
    yield "ffn_down.weight", (hidden, size), Type.Q4_0


def kv_tensors(hidden: int, heads: int, head_dim: int) -> Iterator[Tensor]:
    yield "attn_k.weight", (heads * head_dim, hidden), Type.Q4_0
    yield "attn_v.weight", (heads * head_dim, hidden), Type.Q4_0
    yield "attn_k_norm.weight", (head_dim,), 1.0


def random_blocks(kind: Type) -> np.ndarray:
    """Return the bytes of blocks whose weights are about 0.02 in size."""
    random = np.random.default_rng(0)
    if kind == Type.F16:
        return random.normal(0, 0.02, DISTINCT_BLOCKS + 1).astype(np.float16).view(np.uint8)
    blocks = random.integers(0, 256, (DISTINCT_BLOCKS + 1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    offset, scale = SCALES[kind]
    blocks[:, offset : offset + 2] = random.choice([-scale, scale], (len(blocks), 1)).astype(np.float16).view(np.uint8)
    return blocks.ravel()


def write_gguf(path: Path, architecture: str, metadata: dict[str, object], tensors: list[Tensor]) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in {**metadata, "context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-6}.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    named = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [f"t{i}" for i in range(len(named), tensors[0][1][0])]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(named + words)
    writer.add_token_types([2, 3, 3] + [gguf.TokenType.BYTE] * 256 + [gguf.TokenType.NORMAL] * len(words))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    for name, shape, kind in tensors:
        stored = kind if isinstance(kind, Type) else Type.F32
        in_bytes = gguf.quant_shape_to_byte_shape(shape, stored)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    blocks = {kind: random_blocks(kind) for kind in (*SCALES, Type.F16)}
    for _, shape, kind in tensors:
        if isinstance(kind, Type):
            writer.write_tensor_data(np.resize(blocks[kind], gguf.quant_shape_to_byte_shape(shape, kind)))
        else:
            writer.write_tensor_data(np.full(shape, kind, np.float32))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("work", type=Path)
    parser.add_argument("llama", type=lambda path: Path(path).resolve())
    parser.add_argument("--layers", type=int, help="whole repeats of the real pattern; default: the real number")
    args = parser.parse_args()
    describe, period = MODELS[args.model]
    if args.layers is not None and (args.layers < period or args.layers % period):
        parser.error(f"--layers must be a multiple of {period}")
    args.work.mkdir(parents=True, exist_ok=True)
    library = args.llama / "build/bin"
    includes = [f"-I{args.llama / folder}" for folder in ("include", "ggml/include")]
    source = Path(__file__).with_name("llama_driver.c")
    links = [f"-L{library}", f"-Wl,-rpath,{library}", "-lllama"]
    subprocess.run(["cc", "-O2", source, *includes, "-o", args.work / "llama-driver", *links], check=True)
    write_gguf(path := args.work / "llama-int4-Q4_0.gguf", *(describe(args.layers) if args.layers else describe()))
    compile_model(path, args.work / "precast-int4", quant="int4", evaluate=False, progress=True)


if __name__ == "__main__":
    main()
