"""Make the archive that `check.py` runs from: the runtime, small plans with their logits, and weightless ones.

python tests/gpu_check/bundle.py [--target cuda-sm90] [-o build/gpu-check.tar.xz]
"""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))

import shapes  # noqa: E402
import tiny  # noqa: E402
from check import PYTHON_VERSION  # noqa: E402
from gpu_tiles import tile_settings  # noqa: E402
from harness import plan_logits  # noqa: E402
from oracles import onnx_logits  # noqa: E402
from weightless import write_weightless_plan  # noqa: E402

from precast.compiler import compile_model, export_model  # noqa: E402
from precast.compiler.plan.package import copy_runtime  # noqa: E402
from precast.runtime.system.gpus import cuda_package  # noqa: E402
from precast.targets.registry import find_targets  # noqa: E402

# Each is --quant, --kv-dtype, and the most relative error of a row of logits, on average and at worst.
SMALL = {
    "none": ("none", "fp16", (0.003, 0.015)),  # roundings to float16
    "int8-cache": ("none", "int8", (0.009, 0.045)),  # codes round either way, and a CPU attends with integers
    "fp8": ("fp8", "fp16", (0.015, 0.03)),  # only the head takes int8 activations
    "int8": ("int8", "fp16", (0.06, 0.2)),  # every matmul does, and the reference does not
    "int4": ("int4", "fp16", (0.06, 0.2)),
}
WHEELS = ("apache-tvm-ffi", "msgspec", "numpy", "safetensors", "tokenizers", "typing-extensions", "xxhash")
TOKENS = (tiny.TOKENS * 3)[:590]
SCRIPTS = ("check.py", "jobs.py", "random_weights.py")
REFERENCE = "cpu-avx2"  # which any machine with one of these GPUs can run
LIMIT_BYTES = 60 << 20


def write_small_plans(folder, targets, scratch):
    """Weights are checked against ONNX Runtime in float, and the int8 cache against the CPU's."""
    checkpoint = tiny.write_checkpoint(scratch / "small")
    for name, (quant, kv_dtype, tolerance) in SMALL.items():
        graph = export_model(checkpoint, scratch / name, quant=quant)
        plan = compile_model(graph, folder / name, quant=quant, kv_dtype=kv_dtype, targets=targets, evaluate=False)
        if kv_dtype == "fp16":
            expected = onnx_logits(graph, TOKENS)
        else:
            expected = plan_logits(compile_model(graph, scratch / "cpu", quant=quant, kv_dtype=kv_dtype), TOKENS)
        np.savez(f"{plan}.npz", tokens=TOKENS, logits=expected, tolerance=tolerance)


def write_weightless_plans(root, names, scratch):
    gpus, cpus = find_targets(names), find_targets([REFERENCE])
    for name, model in shapes.VERIFIED.items():
        write_weightless_plan(root / "real" / name, model, gpus + cpus, scratch)
    for name, model in shapes.TIMED.items():
        write_weightless_plan(root / "timed" / name, model, gpus, scratch)
    for name, target in tile_settings(gpus[0]).items():
        write_weightless_plan(root / "sweep" / name, shapes.SWEPT, [target, *cpus], scratch)


def install_wheels(folder, python):
    wheels = [f"{name}=={metadata.version(name)}" for name in WHEELS]
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "_2_17", "2014")]
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={python}", *platforms]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", folder, *wheels], check=True)
    (folder / PYTHON_VERSION.name).write_text(python)
    if cudart := cuda_package("lib/libcudart.so.13"):
        (libraries := folder / "nvidia/cu13/lib").mkdir(parents=True)
        shutil.copy(cudart, libraries)


def copy_code(folder):
    copy_runtime(folder, cuda=True)
    for name in SCRIPTS:
        shutil.copy(HERE / name, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", action="append", help="may be repeated (default: cuda-sm90)")
    parser.add_argument("--python", default="3.12", help="the version on the GPU machine (default: 3.12)")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/gpu-check.tar.xz"))
    args = parser.parse_args()
    targets = args.target or ["cuda-sm90"]
    with tempfile.TemporaryDirectory() as temporary:
        scratch, root = Path(temporary), Path(temporary) / "gpu-check"
        install_wheels(root, args.python)
        copy_code(root)
        write_small_plans(root / "small", targets, scratch)
        write_weightless_plans(root, targets, scratch)
        args.output.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(args.output, "w:xz", preset=1) as archive:
            archive.add(root, root.name)
    size = args.output.stat().st_size
    print(f"{args.output}: {size / 2**20:.1f} MiB. On the GPU: tar xf {args.output.name} && python gpu-check/check.py")
    return int(size > LIMIT_BYTES)


if __name__ == "__main__":
    raise SystemExit(main())
