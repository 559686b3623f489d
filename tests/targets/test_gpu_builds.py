"""The real machine code for every GPU, read but not run."""

import collections
import functools
import itertools
import re
import subprocess
from dataclasses import replace
from unittest import mock

import adapters
import emulated
import gpu_runs
import pytest
import tiny
from code_objects import AMDGPU, amd_kernels, amd_metadata, cuda_kernels, embedded_image
from large import large_only
from recurrences import convolve_op, scan_op
from single_kernels import MAX_TOKENS, build_library

from precast.compiler import compile_model
from precast.compiler.lower.emit import constant_tensors, emit_module
from precast.compiler.lower.program import Program
from precast.quantize.formats import FORMATS
from precast.runtime import Engine, OptionError, PlanError
from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.cuda import nvrtc
from precast.targets.cuda.vendor import SMALL_ARRAYS_BYTES, STATIC_SHARED_BYTES
from precast.targets.gpu.matmul_tiles import tile_tokens
from precast.targets.registry import TARGETS

WITH_MOE = ("cuda-sm90", *["rocm-gfx942"] * emulated.LARGE)  # they are slow to build, and made of the same matmuls
WITH_EVERY_TILE = ("rocm-gfx942", "rocm-gfx1100")  # as is `llama_library`. The others, only in the large tests
H100_MULTIPROCESSORS = 132
AMD_INSTRUCTIONS = {  # for int8 and for float16
    "gfx90a": ["v_mfma_i32_16x16x16i8 v[0:3], v4, v5, 0", "v_mfma_f32_16x16x16f16 v[0:3], v[4:5], v[6:7], 0"],
    "gfx942": ["v_mfma_i32_16x16x32_i8 v[0:3], v[4:5], v[6:7], 0", "v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[6:7], 0"],
    "gfx1100": [
        "v_wmma_i32_16x16x16_iu8 v[0:7], v[8:11], v[12:15], v[0:7]",
        "v_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]",
    ],
}


def llama_matmuls():
    """Each of Llama-8B's, in the default formats."""
    x, norm = ops.Rows("x", 4096), ops.Norm(ops.Array("norm", (4096,)), 1e-5)

    def matrix(name, outputs, inputs=4096, format="int4"):
        return ops.MatrixOperand(name, FORMATS[format], outputs, inputs)

    def with_residual(inputs):
        epilogue = ops.Apply("Add", (matrix("w", 4096, inputs), ops.Rows("residual", 4096)))
        return ops.Linear((ops.Rows("y", 4096),), ops.Rows("x", inputs), (epilogue,))

    qkv = (matrix("q", 4096), matrix("k", 1024), matrix("v", 1024))
    gate = matrix("gate", 14336)
    gated = ops.Apply("Mul", (ops.Apply("Mul", (gate, ops.Apply("Sigmoid", (gate,)))), matrix("up", 14336)))
    return {
        "linear_qkv": ops.Linear(tuple(ops.Rows(f"y{w.name}", w.outputs) for w in qkv), x, qkv, norm),
        "linear_output": with_residual(4096),
        "linear_gated": ops.Linear((ops.Rows("y", 14336),), x, (gated,), norm),
        "linear_down": with_residual(14336),
        "linear_head": ops.Linear((ops.Rows("y", 128256),), x, (matrix("head", 128256, format="int8"),), norm),
    }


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


def every_format(*, moe, formats, caches):
    """A Llama-8B's widths and heads, with a matmul in each format, and each kind of cache."""
    x, y, keys = ops.Rows("x", 4096), ops.Rows("y", 4096), ops.Rows("keys", 1024)
    gate, up = (ops.MatrixOperand(name, FORMATS["int4"], 1024, 4096) for name in ("gate", "up"))
    calls = [ops.Embed((x,), ops.MatrixOperand("table", FORMATS["int8"], 64, 4096))]
    calls += [ops.Embed((keys,), ops.MatrixOperand("keys", FORMATS["int8-g32"], 64, 1024))]
    calls += [ops.Attend((y,), x, keys, keys, ops.Cache(dtype, 8, 128, dtype), 0.1) for dtype in caches]
    if moe:
        scores, routing, down = (
            ops.Rows("scores", 8),
            ops.Rows("routing", 8),
            ops.MatrixOperand("down", FORMATS["int4"], 8 * 4096, 128, 8),
        )
        calls += [
            ops.Embed((scores,), ops.MatrixOperand("scores", FORMATS["float32"], 64, 8)),
            ops.Route((routing,), scores, 2, True),
        ]
        calls += [ops.MoE((y,), x, routing, 2, ops.Apply("Mul", (gate, up)), down, down)]
        calls += latent_layer(scores)
        key_dim = 128 if emulated.LARGE else 32  # Qwen3.5-0.8B has 128, which is slow to build
        for op in (convolve_op(6144, 4), scan_op(16, 16, key_dim, key_dim, delta=True)):
            own = [x for x in ops.inputs(op) if isinstance(x, ops.Rows)]
            named = {x: ops.Rows(f"{x.name}{x.width}", x.width) for x in (*own, *op.outputs)}
            calls += [ops.Embed((named[x],), ops.MatrixOperand(x.name, FORMATS["float32"], 64, x.width)) for x in own]
            calls.append(ops.substitute(op, named))
    calls += [ops.Linear((y,), x, (ops.MatrixOperand(f.replace("-", "_"), FORMATS[f], 4096, 4096),)) for f in formats]
    constants = [
        operand for operand in ops.operands(tuple(calls)) if isinstance(operand, ops.Array | ops.MatrixOperand)
    ]
    return Program(calls, dict.fromkeys(constants), 4096)


def with_one_tile(target):
    return target if emulated.LARGE else replace(target, tiles=replace(target.tiles, **emulated.ONE_TILE))


def built(name, folder):
    """Return a library, and how many tiles of matmuls and how many attentions it has."""
    target = TARGETS[name] if name in WITH_EVERY_TILE else with_one_tile(TARGETS[name])
    formats, caches = ["int4", *["fp8"] * target.vendor.has_float8], ["float16"]
    if name in WITH_MOE:
        formats, caches = [], ["float16", "int8", "int4"]
    if emulated.LARGE:
        formats, caches = list(FORMATS), ["float16", "int8", "int4"]
    program = every_format(moe=name in WITH_MOE, formats=formats, caches=caches)
    target.build(emit_module(program, target), folder / "kernels.so")
    kinds = collections.Counter(map(type, program.calls))
    matmuls = kinds[ops.Linear] + kinds[ops.HeadLinear] + 2 * kinds[ops.MoE]
    return folder / "kernels.so", matmuls * len(tile_tokens(target.tiles)), kinds[ops.Attend]


def having(pattern, kernels):
    return {name for name, lines in kernels.items() if any(re.search(pattern, line) for line in lines)}


def assert_on_tensor_cores(names, tiles, attentions):
    """Every tile of every matmul, and every attention."""
    in_attention = sum(name.startswith("attend") for name in names)
    assert (len(names) - in_attention, in_attention) == (tiles, attentions)


@pytest.mark.parametrize("name", [name for name in TARGETS if name.startswith("cuda")])
def test_cuda_code_uses_tensor_cores_copies_asynchronously_and_never_spills(name, tmp_path):
    library, *counts = built(name, tmp_path)
    assert b"__global__" not in library.read_bytes()
    text, kernels = cuda_kernels(library)
    assert TARGETS[name].gpu in text
    multiplying = having(r"\b[HIQ]MMA\.", kernels)
    assert_on_tensor_cores(multiplying, *counts)
    assert having(r"\bIMMA\.", kernels) and bool(having(r"\bQMMA\.", kernels)) == TARGETS[name].vendor.has_float8
    synchronous = multiplying - having(r"\bLDGSTS\S*\.128", kernels)
    assert synchronous <= {"attend_3_kernel_1", "attend_4_kernel_1"}  # the quantized caches, decoded in registers
    assert having(r"\b(STL|LDL)\b", kernels) == set()
    static = re.findall(r"\.section\s+\.nv\.shared\.(\w+),(.*?)(?=\.section\s|\Z)", text, re.DOTALL)
    reserved = 1 << 10 if int(name.removeprefix("cuda-sm")) >= 90 else 0  # the driver's own, which no limit counts
    sizes = {kernel: sum(map(int, re.findall(r"\.zero\s+(\d+)", body))) - reserved for kernel, body in static}
    assert 0 < max(sizes.values()) <= STATIC_SHARED_BYTES
    assert 0 < max(sizes.get(kernel, 0) for kernel in multiplying) <= SMALL_ARRAYS_BYTES


@pytest.fixture(scope="module")
def llama_library(once):
    return once("llama-sm90.so", lambda path: build_library(TARGETS["cuda-sm90"], llama_matmuls(), path))


@pytest.fixture(scope="module")
def llama_kernels(llama_library):
    return cuda_kernels(llama_library)[1]


def instructions_a_weight(lines, instruction, weights):
    """Return a figure for each loop of a tile of 16 tokens. An instruction takes a lane's `weights` for 8 tokens."""
    jumps = [(i, f"{found[1]}:") for i, line in enumerate(lines) if (found := re.search(r"BRA.*\((.*)\)", line))]
    loops = [[x for x in lines[lines.index(to) : i + 1] if x[-1] != ":"] for i, to in jumps if to in lines[:i]]
    loops = [loop for loop in loops if any(instruction in line for line in loop)]
    assert all(any("LDGSTS" in line for line in loop) for loop in loops)
    return [len(loop) / (sum(instruction in line for line in loop) * weights // 2) for loop in loops]


def test_llamas_matmuls_use_tensor_cores_copy_asynchronously_and_never_spill(llama_kernels):
    multiplying = having(r"\bIMMA\.", llama_kernels)
    assert_on_tensor_cores(multiplying, 3 * len(llama_matmuls()), 0)
    assert having(r"\bLDGSTS\S*\.128", llama_kernels) == multiplying
    assert having(r"\b(STL|LDL)\b", llama_kernels) == set()


def test_llamas_decode_loops_take_at_most_two_instructions_a_4_bit_weight(llama_kernels):
    for name, op in llama_matmuls().items():
        counts = instructions_a_weight(llama_kernels[f"{name}_kernel_1"], "IMMA.16832", 16)
        assert len(counts) == len(op.outputs) and max(counts) <= 2, (name, counts)


@large_only
@pytest.mark.parametrize(("format", "most"), [("int4-g32", 2.55), ("q4_k", 3.05)])
def test_grouped_4_bit_weights_take_no_more_instructions_than_the_manual_says(format, most, tmp_path):
    op = ops.Linear((ops.Rows("y", 4096),), ops.Rows("x", 4096), (ops.MatrixOperand("w", FORMATS[format], 4096, 4096),))
    _, kernels = cuda_kernels(build_library(TARGETS["cuda-sm90"], {"linear": op}, tmp_path / "kernels.so"))
    (count,) = instructions_a_weight(kernels["linear_kernel_1"], "HMMA.16816", 8)
    assert count <= most


def test_a_splits_sums_are_stored_before_a_fence_and_loaded_past_the_cache_after_one(llama_kernels):
    """The emulator runs one block at a time, so only the machine code shows that another block would see them."""
    letters = {"STG": "s", "MEMBAR": "F", "BAR": "B", "ATOMG": "A", "CCTL.IVALL": "I", r"LDG(?!\S*CONSTANT)": "l"}
    pattern = re.compile("|".join(rf"\b({x})\b" for x in letters))
    splitting = having(r"\bATOMG\b", llama_kernels)
    assert {f"linear_{name}_kernel_1" for name in ("qkv", "output", "gated", "down")} <= splitting
    for name in splitting:
        found = filter(None, map(pattern.search, llama_kernels[name]))
        events = "".join(list(letters.values())[x.lastindex - 1] for x in found)
        exchanges = re.findall(r"B(s+)FIBAFIBFI(l+)", events)
        assert len(exchanges) == events.count("A") and events.count("l") == sum(len(x) for _, x in exchanges), name
        assert all(len(loads) % len(stores) == 0 for stores, loads in exchanges), name


def test_each_of_llamas_matmuls_has_a_block_for_every_multiprocessor_at_every_batch_size(llama_library, drivers):
    target = TARGETS["cuda-sm90"]
    calls = []
    for (name, op), tokens in itertools.product(llama_matmuls().items(), [*range(1, 2049, 16), *range(16, 2049, 16)]):
        types = [
            [TensorType((tokens, x.width), "float32")]
            if isinstance(x, ops.Rows)
            else constant_tensors(x, target.layout)
            for x in (*ops.inputs(op), *op.outputs)
        ]  # every tile holds a multiple of 16 tokens, so these are the first and the last size of every grid
        calls.append((name.removeprefix("linear"), [*itertools.chain(*types), *llama_scratch(name)]))
    blocks = emulated.on_fake_gpu(drivers, "sm_90", gpu_runs.count_blocks, llama_library, "linear", calls)
    assert min(blocks) >= H100_MULTIPROCESSORS


@functools.cache
def llama_scratch(name):
    return TARGETS["cuda-sm90"].scratch(llama_matmuls()[name], MAX_TOKENS)


def amd_opcodes(gpu, folder):
    """Return the top half of the first word of each matrix instruction, as LLVM's assembler encodes it."""
    lines = [f".type f{i},@function\nf{i}: {x}\n.size f{i}, 8" for i, x in enumerate(AMD_INSTRUCTIONS[gpu])]
    (folder / "x.s").write_text("\n".join(lines) + "\n")
    flags = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={gpu}", "-c", folder / "x.s", "-o", folder / "x.o"]
    subprocess.run([emulated.ZIG / "zig", "clang", *flags], check=True)
    return [words[0] >> 16 for words in amd_kernels((folder / "x.o").read_bytes()).values()]


@pytest.mark.parametrize(("name", "wavefront"), [("rocm-gfx90a", 64), ("rocm-gfx942", 64), ("rocm-gfx1100", 32)])
def test_rocm_code_uses_matrix_instructions_loads_on_rocm_6_0_and_never_spills(name, wavefront, tmp_path):
    library, *counts = built(name, tmp_path)
    image = embedded_image(library, AMDGPU)
    assert image[8] == 3  # the ELF ABI of code object version 5
    opcodes = set(amd_opcodes(TARGETS[name].gpu, tmp_path))
    used = {kernel: opcodes & {word >> 16 for word in words} for kernel, words in amd_kernels(image).items()}
    assert_on_tensor_cores([kernel for kernel in used if used[kernel]], *counts)
    assert len(set().union(*used.values())) == 2
    metadata = amd_metadata(image)
    kernels = metadata["amdhsa.kernels"]
    assert TARGETS[name].gpu in metadata["amdhsa.target"] and {kernel[".wavefront_size"] for kernel in kernels} == {
        wavefront
    }
    assert 8 << 10 < max(kernel[".group_segment_fixed_size"] for kernel in kernels) <= 64 << 10
    assert [
        kernel[".name"] for kernel in kernels if kernel[".vgpr_spill_count"] or kernel[".private_segment_fixed_size"]
    ] == []


@pytest.fixture(scope="module")
def gpu_only_plan(once, tiny_onnx):
    def build(path):
        with mock.patch.dict(TARGETS, {"rocm-gfx942": with_one_tile(TARGETS["rocm-gfx942"])}):
            compile_model(tiny_onnx("int4"), path, targets=["rocm-gfx942", "cpu-arm64"], evaluate=False)

    return once("gpu-only", build)


def test_every_rocm_launch_agrees_with_the_code_objects_metadata(drivers, gpu_only_plan, tmp_path):
    adapter = adapters.write_adapter(tmp_path, "plain")
    batches = [[tiny.TOKENS[:40]], [[1, 2], [3], [4]], *([[i] for i in range(n)] for n in (20, 70))]
    launched, present, problems, replays = emulated.on_fake_gpu(
        drivers, "gfx942", gpu_runs.checked_rocm_run, gpu_only_plan, "rocm-gfx942", batches, adapter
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
