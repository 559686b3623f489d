"""The real machine code for every GPU, read but not run."""

import collections
import re
import subprocess

import emulated
import gpu_runs
import pytest
import tiny
from code_objects import AMDGPU, CUDA, amd_metadata, embedded_image
from recurrences import convolve_op, scan_op

from precast.compiler import compile_model
from precast.compiler.lower.emit import emit_module
from precast.compiler.lower.program import Program
from precast.quantize.formats import FORMATS
from precast.runtime import Engine, OptionError, PlanError
from precast.runtime.system.gpus import cuda_package
from precast.targets import ops
from precast.targets.cuda import nvrtc
from precast.targets.registry import TARGETS

WITH_MOE = ("cuda-sm90", "rocm-gfx942")  # they are slow to build, and are made of the same matmuls


def latent_layer(scores):
    """GLM-4.7-Flash's attention, with MXFP4 matrices for its heads, and a grouped sigmoid router."""
    query, latent, heads = ops.Rows("query", 20 * 576), ops.Rows("latent", 576), ops.Rows("heads", 20 * 576)
    sigmoid = ops.SigmoidRouting(ops.Array("bias", (8,)), 4, 2)
    return [
        *(ops.Embed((y,), ops.MatrixOperand(y.name, FORMATS["float16"], 64, y.width)) for y in (query, latent)),
        ops.Attend((heads,), query, latent, latent, ops.Cache("latents", 1, 576, latent=True), 0.1),
        ops.HeadLinear((ops.Rows("values", 5120),), heads, ops.MatrixOperand("v_b", FORMATS["mxfp4"], 5120, 576), 20),
        ops.Route((ops.Rows("grouped", 8),), scores, 2, True, sigmoid),
    ]


def every_format(*, moe):
    """A Llama-8B's widths and heads, with a matmul in each format, two in one kernel, and each kind of cache."""
    x, y, keys = ops.Rows("x", 4096), ops.Rows("y", 4096), ops.Rows("keys", 1024)
    gate, up = (
        ops.MatrixOperand("gate", FORMATS["int4-g32"], 1024, 4096),
        ops.MatrixOperand("up", FORMATS["int4-g32"], 1024, 4096),
    )
    norm = ops.Norm(ops.Array("norm", (4096,)), 1e-5)
    calls = [ops.Embed((x,), ops.MatrixOperand("table", FORMATS["int8-g32"], 64, 4096))]
    calls += [ops.Linear((keys,), x, (ops.Apply("Mul", (ops.Apply("Sigmoid", (gate,)), up)),), norm)]
    calls += [
        ops.Attend((y,), x, keys, keys, ops.Cache(dtype, 8, 128, dtype), 0.1) for dtype in ("float16", "int8", "int4")
    ]
    if moe:
        scores, routing, down = (
            ops.Rows("scores", 8),
            ops.Rows("routing", 8),
            ops.MatrixOperand("down", FORMATS["int4-g32"], 8 * 4096, 128),
        )
        calls += [
            ops.Embed((scores,), ops.MatrixOperand("scores", FORMATS["float32"], 64, 8)),
            ops.Route((routing,), scores, 2, True),
        ]
        calls += [ops.MoE((y,), x, routing, 2, ops.Apply("Mul", (gate, up)), down, down)]
        calls += latent_layer(scores)
        for op in (convolve_op(6144, 4), scan_op(16, 16, 128, 128, delta=True)):  # Qwen3.5-0.8B's
            own = [x for x in ops.inputs(op) if isinstance(x, ops.Rows)]
            named = {x: ops.Rows(f"{x.name}{x.width}", x.width) for x in (*own, *op.outputs)}
            calls += [ops.Embed((named[x],), ops.MatrixOperand(x.name, FORMATS["float32"], 64, x.width)) for x in own]
            calls.append(ops.substitute(op, named))
    calls += [
        ops.Linear((y,), x, (ops.MatrixOperand(f, FORMATS[f], 4096, 4096),))
        for f in ("int8-g32", "fp8", "float32", "float16", "bfloat16")
    ]
    constants = [
        operand for operand in ops.operands(tuple(calls)) if isinstance(operand, ops.Array | ops.MatrixOperand)
    ]
    return Program(calls, dict.fromkeys(constants), 4096)


def built(name, folder):
    program = every_format(moe=name in WITH_MOE)
    TARGETS[name].build(emit_module(program, TARGETS[name]), folder / "kernels.so")
    return folder / "kernels.so"


@pytest.mark.parametrize("name", [name for name in TARGETS if name.startswith("cuda")])
def test_cuda_code_uses_tensor_cores_fits_shared_memory_and_never_spills(name, tmp_path):
    library = built(name, tmp_path)
    assert b"__global__" not in library.read_bytes()
    (tmp_path / "kernels.cubin").write_bytes(embedded_image(library, CUDA))
    text = subprocess.check_output([cuda_package("bin/nvdisasm"), tmp_path / "kernels.cubin"], text=True)
    assert TARGETS[name].gpu in text
    sections = collections.defaultdict(dict)
    for kind, kernel, body in re.findall(
        r"\.section\s+\.(text|nv\.shared)\.(\w+),(.*?)(?=\.section\s|\Z)", text, re.DOTALL
    ):
        sections[kind][kernel] = body
    assert sum("HMMA" in code for code in sections["text"].values()) == (9 if name in WITH_MOE else 6)
    assert [kernel for kernel, code in sections["text"].items() if re.search(r"\b(STL|LDL)\b", code)] == []
    shared = [sum(map(int, re.findall(r"\.zero\s+(\d+)", body))) for body in sections["nv.shared"].values()]
    assert 32 << 10 < max(shared) <= 48 << 10


@pytest.mark.parametrize(("name", "wavefront"), [("rocm-gfx90a", 64), ("rocm-gfx942", 64), ("rocm-gfx1100", 32)])
def test_rocm_code_has_the_right_wavefront_fits_shared_memory_and_never_spills(name, wavefront, tmp_path):
    metadata = amd_metadata(embedded_image(built(name, tmp_path), AMDGPU))
    kernels = metadata["amdhsa.kernels"]
    assert TARGETS[name].gpu in metadata["amdhsa.target"] and {kernel[".wavefront_size"] for kernel in kernels} == {
        wavefront
    }
    assert 32 << 10 < max(kernel[".group_segment_fixed_size"] for kernel in kernels) <= 64 << 10
    assert [
        kernel[".name"] for kernel in kernels if kernel[".vgpr_spill_count"] or kernel[".private_segment_fixed_size"]
    ] == []


@pytest.fixture(scope="module")
def gpu_only_plan(once, tiny_onnx):
    return once(
        "gpu-only",
        lambda path: compile_model(tiny_onnx("int4"), path, targets=["rocm-gfx942", "cpu-arm64"], evaluate=False),
    )


def test_every_rocm_launch_agrees_with_the_code_objects_metadata(drivers, gpu_only_plan):
    batches = [[tiny.TOKENS[:40]], [[1, 2], [3], [4]], [[i] for i in range(12)]]
    launched, present, problems, replays = emulated.on_fake_gpu(
        drivers, "gfx942", gpu_runs.checked_rocm_run, gpu_only_plan, "rocm-gfx942", batches
    )
    assert launched == present and problems == [] and replays >= 3


def test_a_plan_that_cannot_run_here_says_what_it_has_what_is_here_and_what_to_do(gpu_only_plan):
    if any(TARGETS[name].needs.unmet() is None for name in ("rocm-gfx942", "cpu-arm64")):
        pytest.skip("this machine can run it")
    with pytest.raises(
        PlanError, match=r"rocm-gfx942 needs an AMD gfx942 GPU, and .*; cpu-arm64 needs an aarch64.*--target cpu"
    ):
        Engine(gpu_only_plan)


def test_a_missing_extra_names_the_install_command(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "cuda_package", lambda name: None)
    with pytest.raises(OptionError, match=r"pip install '\.\[cuda\]'"):
        compile_model(checkpoint, tmp_path / "plan", targets=["cuda-sm90"])
