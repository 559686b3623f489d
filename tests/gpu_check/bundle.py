"""Make the archive that `check.py` runs from: the runtime, small plans with their logits, and large plans to time.

python tests/gpu_check/bundle.py [--target cuda-sm90] [-o build/gpu-check.tar.xz]
"""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))

import tiny  # noqa: E402
from harness import plan_logits  # noqa: E402
from oracles import onnx_logits  # noqa: E402

from precast.compiler import compile_model, export_model  # noqa: E402
from precast.compiler.frontend.model import read_model  # noqa: E402
from precast.compiler.graph.weights import replace_weights  # noqa: E402
from precast.compiler.lower.program import read_program  # noqa: E402
from precast.compiler.plan import writer  # noqa: E402
from precast.compiler.plan.kernels import generate_code  # noqa: E402
from precast.compiler.plan.package import copy_runtime  # noqa: E402
from precast.compiler.progress import Progress  # noqa: E402
from precast.compiler.quantization.weights import default_formats  # noqa: E402
from precast.compiler.source.find import local_source  # noqa: E402
from precast.quantize.smoothing import share_inputs  # noqa: E402
from precast.quantize.weight import Weight  # noqa: E402
from precast.runtime.system.gpus import cuda_package  # noqa: E402
from precast.targets.registry import find_targets  # noqa: E402

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
SMALL = {"none": ("none", "fp16"), "int8": ("int8", "fp16"), "int4": ("int4", "fp16"), "fp8": ("fp8", "fp16")}
SMALL["int8-cache"] = ("none", "int8")
WHEELS = ("apache-tvm-ffi", "msgspec", "numpy", "tokenizers", "typing-extensions", "xxhash")
TOKENS = (tiny.TOKENS * 3)[:590]
LIMIT_BYTES = 60e6


def write_small_plans(folder, targets, scratch):
    """Weights are checked against ONNX Runtime in float, and the int8 cache against the CPU's."""
    checkpoint = tiny.write_checkpoint(scratch / "small")
    for name, (quant, kv_dtype) in SMALL.items():
        graph = export_model(checkpoint, scratch / name, quant=quant)
        plan = compile_model(graph, folder / name, quant=quant, kv_dtype=kv_dtype, targets=targets, evaluate=False)
        if kv_dtype == "fp16":
            expected = onnx_logits(graph, TOKENS)
        else:
            expected = plan_logits(compile_model(graph, scratch / "cpu", quant=quant, kv_dtype=kv_dtype), TOKENS)
        np.savez(f"{plan}.npz", tokens=TOKENS, logits=expected)


def write_weightless_plan(folder, shapes, quant, targets, scratch):
    tiny.write_hollow_checkpoint(scratch / "large", shapes)
    model = read_model(local_source(scratch / "large", None))
    graph = model.copy_graph()
    formats, weights = default_formats(graph, quant), {}
    for group in share_inputs(formats):
        own = [Weight.deferred(formats[site], site.shape, None) for site in group]
        weights |= {site: replace(x, smoothing=own[0].smoothing) for site, x in zip(group, own, strict=True)}
    replace_weights(graph.graph, weights)
    folder.mkdir(parents=True)
    program = read_program(graph, model.max_context)
    quiet = Progress(visible=False)
    libraries = [generate_code(program, target, folder, quiet, None) for target in find_targets(targets)]
    unhashed = SimpleNamespace(source_files=dict, max_context=model.max_context)
    with mock.patch.object(writer, "write_weights"), mock.patch.object(writer, "write_graph"):
        layouts = writer.pack_weights(folder, program, find_targets(targets), quiet)
        options = {"quant": quant}
        writer.write_plan(folder, unhashed, graph, program, layouts, libraries, tiny.tokenizer_files(), options)


def write_runtime(folder, python):
    wheels = [f"{name}=={metadata.version(name)}" for name in WHEELS]
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "_2_17", "2014")]
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={python}", *platforms]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", folder, *wheels], check=True)
    copy_runtime(folder, cuda=True)
    if cudart := cuda_package("lib/libcudart.so.13"):
        (libraries := folder / "nvidia/cu13/lib").mkdir(parents=True)
        shutil.copy(cudart, libraries)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", action="append", help="may be repeated (default: cuda-sm90)")
    parser.add_argument("--python", default="3.12", help="the version on the GPU machine (default: 3.12)")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/gpu-check.tar.xz"))
    args = parser.parse_args()
    targets = args.target or ["cuda-sm90"]
    with tempfile.TemporaryDirectory() as temporary:
        scratch, root = Path(temporary), Path(temporary) / "gpu-check"
        write_runtime(root, args.python)
        write_small_plans(root / "small", targets, scratch)
        for quant in ("int4", "int8", "fp8"):
            write_weightless_plan(root / "large" / quant, LLAMA_8B, quant, targets, scratch)
        shutil.copy(HERE / "check.py", root)
        args.output.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(args.output, "w:xz", preset=1) as archive:
            archive.add(root, root.name)
    size = args.output.stat().st_size
    print(f"{args.output}: {size / 1e6:.1f} MB. On the GPU: tar xf {args.output.name} && python gpu-check/check.py")
    return int(size > LIMIT_BYTES)


if __name__ == "__main__":
    raise SystemExit(main())
