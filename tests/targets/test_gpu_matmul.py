"""The matmul kernels on the emulated GPU, against NumPy, with each vendor's matrix instructions."""

import platform

import emulated
import numpy as np
import pytest
from gpu_tiles import tile_settings
from large import large_only
from single_kernels import random_weights, rotated_product

from precast.quantize.formats import FORMATS, MXFP4, ROTATED_FORMATS
from precast.quantize.weight import Weight
from precast.targets import ops
from precast.targets.cuda.vendor import Nvidia
from precast.targets.gpu.matmul_tiles import choose_tiles
from precast.targets.gpu.pipeline import CHUNK
from precast.targets.gpu.tiles import Tiles
from precast.targets.layout.panels import PanelLayout
from precast.targets.registry import TARGETS

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is written for x86-64")

INT4, INT8 = FORMATS["int4"], FORMATS["int8"]
X = ops.Rows("x", 470)  # eight blocks, of which the last has one short group
MULTIPLIED_ELSEWHERE = ("float32", "float16", "bfloat16", "int4", "int5", "int6", "int8", "mxfp4", "q5_0", "q5_k")

# The most relative error of the median row, and of any.
HALF = (4e-4, 8e-4)  # rounding to float16 costs 2e-4, and both operands may be rounded
EXACT = (1e-6, 5e-3)  # integer sums, though now and then an activation rounds the other way, which costs 1e-3
TWO_FACTORS = (8e-4, 1.6e-3)  # of a product of matmuls, in float16 or as two FP8 codes


def linear(*formats, outputs=100):
    """The product of the formats' products."""
    epilogue, *others = (ops.MatrixOperand(f"w{i}", format, outputs, X.width) for i, format in enumerate(formats))
    return ops.Linear((ops.Rows("y", outputs),), X, (ops.Apply("Mul", (epilogue, *others)) if others else epilogue,))


def product(rows, weight, outputs=slice(None), expert=0):
    """What a kernel should compute, which for a rotated weight includes rounding the activations."""
    if not weight.format.is_rotated:
        return rows.astype("f8") @ weight.dequantize()[outputs].T
    return rotated_product(rows, weight, outputs, expert)


def operands(op, random, **given):
    """Return random values for an operation's inputs, and the tensors that its kernel takes for them."""
    values = {x: given[x.name] if x.name in given else random_weights(x, random) for x in ops.inputs(op)}
    packed = (PanelLayout().pack(x, value) if isinstance(value, Weight) else [value] for x, value in values.items())
    return values, [tensor for tensors in packed for tensor in tensors]


def assert_close(actual, expected, tolerance):
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < tolerance[0] and errors.max() < tolerance[1]


def check_linear(kernels, name, op, tokens, tolerance):
    random = np.random.default_rng(tokens)
    x = (random.normal(size=(tokens, X.width)) * random.choice([1e-6, 1, 30000], (tokens, 1))).astype("f4")
    values, tensors = operands(op, random, x=x)
    expected = np.prod([product(x, values[matrix]) for matrix in ops.matrices(op)], axis=0)
    assert_close(kernels.call(name, tensors, expected.shape), expected, tolerance)


@pytest.mark.parametrize("like", ["cuda-sm90", *["rocm-gfx942", "rocm-gfx1100"] * emulated.LARGE])
def test_every_format_matches_numpy(gpu_kernels, like):
    names = [name for name in FORMATS if emulated.LARGE or name not in MULTIPLIED_ELSEWHERE]
    named = {name.replace("-", "_"): linear(FORMATS[name]) for name in names}
    with gpu_kernels(like, named, **({} if emulated.LARGE else emulated.ONE_TILE)) as kernels:
        for name, op in named.items():
            for tokens in (1, 40, 130) if emulated.LARGE else (20,):
                check_linear(kernels, name, op, tokens, EXACT if ops.matrices(op)[0].format.is_rotated else HALF)


@pytest.mark.parametrize("like", ["cuda-sm89", "rocm-gfx942", "rocm-gfx90a", "rocm-gfx1100"])
def test_every_tile_of_every_matrix_instruction_matches_numpy_split_or_not(gpu_kernels, like):
    """Two elements share the pipeline. The last step has too many tiles to split, and the first two have few."""
    op = linear(INT4, FORMATS["fp8" if "cuda" in like else "int4-g32"], outputs=70)
    with gpu_kernels(like, {"mixed": op}, blocks=4) as kernels:
        for tokens in (1, 16, 17, 64, 65, 256):
            check_linear(kernels, "mixed", op, tokens, TWO_FACTORS)


@large_only
@pytest.mark.parametrize("setting", tile_settings(TARGETS["cuda-sm90"]))
def test_each_setting_that_the_gpu_check_sweeps_matches_numpy(gpu_kernels, setting):
    op = linear(INT4, INT4, outputs=300)
    with gpu_kernels("cuda-sm90", {"swept": op}, **vars(tile_settings(TARGETS["cuda-sm90"])[setting].tiles)) as kernels:
        for tokens in (3, 20, 40, 130):
            check_linear(kernels, "swept", op, tokens, EXACT)


def test_a_kernel_with_just_under_48_kib_of_stages_asks_for_room_for_its_other_arrays(gpu_kernels):
    op = linear(FORMATS["q5_0"], FORMATS["int6"], outputs=8)
    tiles = Tiles(decode_tokens=(), prefill_tokens=16, prefill_token_waves=1, prefill_output_waves=4)
    (tile,) = choose_tiles([ops.matrices(op)], Nvidia(), tiles)
    assert 47 << 10 < tile.shared_chunks(ops.matrices(op), Nvidia()) * CHUNK < 48 << 10
    with gpu_kernels("cuda-sm90", {"nearly": op}, **vars(tiles)) as kernels:
        check_linear(kernels, "nearly", op, 2, TWO_FACTORS)


def test_outputs_have_their_own_formats_and_share_a_norm_and_a_nan_stays_in_its_row(gpu_kernels):
    wide, narrow = ops.MatrixOperand("a", INT8, 132, X.width), ops.MatrixOperand("b", MXFP4, 8, X.width)
    epilogues = ops.Apply("Add", (wide, ops.Rows("residual", 132))), narrow
    op = ops.Linear((ops.Rows("y", 132), ops.Rows("z", 8)), X, epilogues, ops.Norm(ops.Array("norm", (X.width,)), 1e-5))
    random = np.random.default_rng(0)
    x, residual, norm = (random.normal(size=shape).astype("f4") for shape in ((5, X.width), (5, 132), X.width))
    x[4, 300] = np.nan
    values, tensors = operands(op, random, x=x, residual=residual, norm=norm)
    normalized = x[:4] * norm / np.sqrt((x[:4] ** 2).mean(axis=1, keepdims=True) + 1e-5)
    with gpu_kernels("cuda-sm90", {"both": op}, decode_tokens=()) as kernels:
        y, z = kernels.call("both", tensors, (5, 132), (5, 8))
    assert_close(y[:4], product(normalized, values[wide]) + residual[:4], EXACT)
    assert_close(z[:4], product(normalized, values[narrow]), HALF)
    assert np.isnan(y[4]).all() and np.isnan(z[4]).all()


def test_experts_and_heads_each_multiply_by_their_own_panels(gpu_kernels):
    experts, x, y = 5, ops.Rows("x", 250), ops.Rows("y", 40)
    up, down = (
        ops.MatrixOperand("up", INT4, 5 * 96, 250),
        ops.MatrixOperand("down", INT8, 5 * 64, 96, 5),
    )
    by_head = ops.MatrixOperand("w", INT4, 5 * 32, 50)
    named = {
        "moe": ops.MoE((y,), x, ops.Rows("routing", experts), 2, up, down, down),
        "heads": ops.HeadLinear((ops.Rows("y", 160),), x, by_head, 5),
    }
    with gpu_kernels("cuda-sm90", named) as kernels:
        for tokens in (1, 20, 60, 200):  # every token takes expert 1, which so has several tiles, and none takes 3
            random = np.random.default_rng(tokens)
            rows, routing = random.normal(size=(tokens, 250)).astype("f4"), np.zeros((tokens, experts), "f4")
            routing[:, 1], routing[range(tokens), random.choice([0, 2, 4], tokens)] = 0.75, 0.25
            values, tensors = operands(named["moe"], random, x=rows, routing=routing)
            hidden = np.split(product(rows, values[up]), experts, axis=1)
            results = [product(hidden[e], values[down], slice(64 * e, 64 * e + 40), e) for e in range(experts)]
            assert_close(kernels.call("moe", tensors, (tokens, 40)), np.einsum("te,eto->to", routing, results), EXACT)
            values, tensors = operands(named["heads"], random, x=rows)
            heads = enumerate(np.split(rows, 5, axis=1))
            expected = np.hstack([product(head, values[by_head], slice(32 * i, 32 * i + 32)) for i, head in heads])
            assert_close(kernels.call("heads", tensors, (tokens, 160)), expected, EXACT)


def test_an_embedding_is_the_dequantized_row(gpu_kernels):
    tables = {format.name: ops.MatrixOperand("w", format, 100, 150) for format in ROTATED_FORMATS}
    tokens = np.array([0, 31, 32, 99], np.int32)
    with gpu_kernels("cuda-sm90", {name: ops.Embed((ops.Rows("y", 150),), x) for name, x in tables.items()}) as kernels:
        for name, table in tables.items():
            weight = random_weights(table, np.random.default_rng(0))
            actual = kernels.call(name, [*PanelLayout().pack(table, weight), tokens], (4, 150))
            assert_close(actual, weight.dequantize()[tokens], (1e-6, 1e-6))


@pytest.mark.parametrize(
    "fault",
    [
        "#define precast_wait nothing\ntemplate <int> void nothing() {}",
        "template <int n> void wait_for_less() { precast_wait<n + 1>(); }\n#define precast_wait wait_for_less",
        "#define precast_mma_int8(sums, a, ...) precast_mma_int8(sums, __shfl_xor_sync(0, a, 1), __VA_ARGS__)",
    ],
    ids=["no wait", "a wait for too little", "swapped lanes"],
)
def test_a_removed_wait_or_a_swapped_lane_gives_a_wrong_answer(fault, gpu_kernels, monkeypatch):
    machine_code = emulated.EmulatedTarget.machine_code
    start = 'extern "C" __global__'

    def faulty(target, source):
        return machine_code(target, source.replace(start, f"{start} void unused(int x) {{}}\n{fault}\n{start}", 1))

    monkeypatch.setattr(emulated.EmulatedTarget, "machine_code", faulty)
    op = linear(INT4)
    with gpu_kernels("cuda-sm90", {"faulty": op}, decode_tokens=()) as kernels, pytest.raises(AssertionError):
        check_linear(kernels, "faulty", op, 3, (0.1, 0.5))
