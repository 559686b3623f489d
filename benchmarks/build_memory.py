"""The peak memory of compiling and measuring a few layers at gpt-oss-20b's shapes, with random weights.

It writes about 6 GB to a temporary folder. The tokenizer is one of the tests' GGUF files'.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.source.find import local_source

TOKENIZER = Path(__file__).parents[1] / "tests/references/gguf/gpt-oss.gguf"
VOCAB_SIZE, HIDDEN_SIZE, EXPERTS, HEADS, KV_HEADS, HEAD_DIM = 201088, 2880, 32, 64, 8, 64
CHUNK = 1 << 20  # random numbers, which repeat in a larger tensor
GB = 1e9


def tensor_shapes(layers: int) -> dict[str, tuple[int, ...]]:
    """Return the published checkpoint's tensors. An expert's intermediate size is the hidden size."""
    hidden = HIDDEN_SIZE
    layer: dict[str, tuple[int, ...]] = {"self_attn.sinks": (HEADS,)}
    layer |= dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (hidden,))
    linears = {"self_attn.q_proj": (HEADS * HEAD_DIM, hidden), "self_attn.o_proj": (hidden, HEADS * HEAD_DIM)}
    linears |= {f"self_attn.{part}_proj": (KV_HEADS * HEAD_DIM, hidden) for part in "kv"}
    linears["mlp.router"] = (EXPERTS, hidden)
    for module, shape in linears.items():
        layer |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
    for name, outputs in (("mlp.experts.gate_up_proj", 2 * hidden), ("mlp.experts.down_proj", hidden)):
        groups = (EXPERTS, outputs, hidden // 32)
        layer |= {f"{name}_blocks": (*groups, 16), f"{name}_scales": groups, f"{name}_bias": groups[:2]}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    tables = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCAB_SIZE, hidden))
    return shapes | tables | {"model.norm.weight": (hidden,)}


def random_chunk(name: str, random: np.random.Generator) -> np.ndarray:
    if name.endswith("_blocks"):
        return random.integers(0, 256, CHUNK, np.uint8)
    if name.endswith("_scales"):
        return random.integers(118, 121, CHUNK, np.uint8)
    return random.normal("norm" in name, 0.02, CHUNK).astype(ml_dtypes.bfloat16)


def write_checkpoint(folder: Path, layers: int) -> None:
    """Write the safetensors file a chunk at a time, which its library cannot."""
    header = {}
    end = 0
    for name, shape in tensor_shapes(layers).items():
        dtype, size = ("U8", 1) if name.endswith(("_blocks", "_scales")) else ("BF16", 2)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + size * math.prod(shape))}
        end += size * math.prod(shape)
    random = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        encoded = json.dumps(header).encode()
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, shape in tensor_shapes(layers).items():
            chunk = random_chunk(name, random)
            file.writelines(chunk[: math.prod(shape) - start].tobytes() for start in range(0, math.prod(shape), CHUNK))
    config = {"model_type": "gpt_oss", "num_hidden_layers": layers, "vocab_size": VOCAB_SIZE}
    config |= {"hidden_size": HIDDEN_SIZE, "intermediate_size": HIDDEN_SIZE, "num_local_experts": EXPERTS}
    config |= {"num_attention_heads": HEADS, "quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    for name, content in read_tokenizer_files(local_source(TOKENIZER, None).folder).items():
        (folder / name).write_bytes(content)


def anonymous_bytes(pid: int) -> int:
    """Return a process's resident memory without its mapped files, which the system can take back."""
    _, found, rest = Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")
    return 1024 * int(rest.split()[0]) if found else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (model := folder / "model").mkdir()
        write_checkpoint(model, layers)
        command = [Path(sys.executable).with_name("precast"), "compile", model, "-o", folder / "plan"]
        anonymous = 0
        with subprocess.Popen(command, env={**os.environ, "PRECAST_CACHE_DIR": str(folder / "cache")}) as build:
            while build.poll() is None:
                anonymous = max(anonymous, anonymous_bytes(build.pid))
                time.sleep(0.05)
        if build.returncode:
            sys.exit(build.returncode)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{layers} layers: {usage.ru_utime + usage.ru_stime:.0f} s of CPU time")
        print(f"peak resident memory: {1024 * usage.ru_maxrss / GB:.2f} GB, with the plan's mapped weights")
        print(f"peak without mapped files, sampled 20 times a second: {anonymous / GB:.2f} GB")


if __name__ == "__main__":
    main()
