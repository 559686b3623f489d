"""Build single kernels, and say in NumPy what they should compute."""

import dataclasses

import numpy as np
from tvm import relax

from precast.quantize.formats import FOREIGN_FORMATS, GROUP, STEP_GROUP, Packing, count_groups, unpacked_dtype
from precast.quantize.rotation import BLOCK, count_blocks, rotate
from precast.quantize.weight import Weight
from precast.runtime.executor import native
from precast.runtime.executor.cpu.threads import ThreadPool
from precast.runtime.plan.manifest import PAGE_SIZE
from precast.runtime.system.memory import reserve
from precast.targets import ops
from precast.targets.codegen.tir import lanes_of, let
from precast.targets.cpu import isa
from precast.targets.cpu.vector import shuffle, take_lanes
from precast.targets.layout.panels import PanelLayout
from precast.targets.layout.tiling import ceil_div

MAX_TOKENS = 256


def random_weights(matrix, random):
    """Integer codes cover their whole range, -128 included."""
    shape, groups = (matrix.outputs, matrix.inputs), (matrix.outputs, count_groups(matrix.inputs))
    format = matrix.format
    if not format.is_quantized:
        return Weight.of(format, random.normal(size=shape).astype(format.code_dtype))
    if format.is_rotated:
        return _random_rotated(matrix, random)
    if format in FOREIGN_FORMATS:
        return _random_foreign(matrix, random)
    if format.codebook:
        exponents = random.integers(121, 125, groups, np.uint8).view(format.scale_type.numpy())
        return Weight.of(format, random.choice(np.array(format.codebook, np.int8), shape), exponents)
    scales = random.uniform(0.5, 1, groups).astype(np.float16)
    if not format.is_integer:
        codes = random.integers(0, 127, shape, np.uint8) | random.choice(np.array([0, 128], np.uint8), shape)
        return Weight.of(format, codes.view(format.code_dtype), scales / 64)
    if not format.has_zeros:
        return Weight.of(format, random.integers(-128, 128, shape, np.int8), scales / 64)
    codes, zeros = (random.integers(0, 2**format.bits, size, np.uint8) for size in (shape, groups))
    return Weight.of(format, codes, scales / 4, zeros)


def _random_foreign(matrix, random):
    """Codes and steps cover their whole ranges, and scales and mins have either sign."""
    format = matrix.format
    shapes = Weight.deferred(format, (matrix.outputs, matrix.inputs), None).part_shapes
    codes = format.codebook or range(format.levels[0], format.levels[1] + 1)

    def part(role):
        if role == "codes":
            return random.choice(np.array(codes, format.code_dtype), shapes[role])
        if role in ("scales", "mins"):
            sizes = random.uniform(0.5, 1, shapes[role]) / (1024 if format.step_type else 16)
            return (sizes * random.choice([-1, 1], shapes[role])).astype(format.scale_type.numpy())
        steps = np.arange(2**format.step_type.bitwidth, dtype=np.uint8).view(unpacked_dtype(format.step_type))
        return random.choice(steps[np.isfinite(steps)], shapes[role])

    return Weight.of(format, *map(part, shapes))


def _random_rotated(matrix, random):
    """Matrices of one width get the same smoothing scales, so that they can share an input."""
    format = matrix.format
    filled = count_blocks(matrix.inputs) * BLOCK
    codes = random.integers(*format.levels, (matrix.outputs, filled), np.int8, endpoint=True)
    scales = random.uniform(0.5, 1, (matrix.outputs, 1)).astype(np.float32) / 64
    runs = (matrix.outputs, filled // STEP_GROUP)
    steps = [random.choice(np.array(format.steps, np.int8), runs)] if format.steps else []
    smoothing = np.random.default_rng(filled).choice([-1.5, -0.75, 0.5, 1, 2], (matrix.experts, filled))
    return Weight.of(format, codes, scales, *steps, smoothing.astype(np.float16), inputs=matrix.inputs)


def fake_quantize_activations(rows):
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % GROUP))).reshape(len(rows), -1, GROUP)
    peaks = np.abs(padded).max(axis=-1, keepdims=True) + np.float32(1e-30)
    codes = np.rint(padded.astype(np.float64) * (np.float32(127) / peaks))
    return (codes * peaks / 127).reshape(len(rows), -1)[:, : rows.shape[1]]


def rotated_product(rows, weight, outputs=slice(None), expert=0):
    """Return `rows @ weight.T` as a CPU computes it for a rotated weight, with one int8 scale for each token."""
    smoothing = weight.smoothing()[expert].astype(np.float64)
    rotated = rotate(np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))) * smoothing)
    scales = (np.abs(rotated).max(axis=1, keepdims=True) + 1e-30) / 127
    return (
        np.rint(rotated / scales)
        @ weight.integers()[outputs].T.astype(np.float64)
        * scales
        * weight.scales()[outputs].T
    )


def as_cached(heads, dtype):
    """Return [tokens, heads, head_dim] as a cache with codes of that type holds it."""
    if dtype.startswith("float"):
        return heads.astype(dtype).astype(np.float64)
    if dtype == "int8":
        scales = np.abs(heads).max(axis=-1, keepdims=True) / np.float32(127)
        return np.rint(heads / scales) * scales.astype(np.float64)
    size = heads.shape[-1] + -heads.shape[-1] % (32 if dtype == "int4" else 16)
    run = np.arange(size & -size)
    hadamard = np.kron(np.eye(size // len(run)), (-1.0) ** np.bitwise_count(run[:, None] & run) / len(run) ** 0.5)
    rotation = hadamard[: heads.shape[-1]]
    return (as_nibbles(heads @ rotation) if dtype == "int4" else as_cached(heads @ rotation, "int8")) @ rotation.T


def as_nibbles(heads):
    def levels(x, top):
        root = np.sqrt(np.abs(x) / np.abs(x).max(axis=-1, keepdims=True) / top * 124 + 20)
        return np.sign(x) * (np.clip(np.rint(root), 5, 12) ** 2 - 20)

    def projected(x, onto, to_bfloat16=True):
        factor = ((x * onto).sum(-1, keepdims=True) / (onto * onto).sum(-1, keepdims=True)).astype(np.float32)
        return onto * ((factor.view(np.int32) & -65536).view(np.float32) if to_bfloat16 else factor)

    shared = projected(heads, levels(heads, 1)[np.arange(len(heads)) // PAGE_SIZE * PAGE_SIZE])
    rest = heads - shared
    tries = np.stack([levels(rest, top) for top in (0.84, 0.92, 1.0, 1.08)])
    best = np.linalg.norm(projected(rest, tries, False) - rest, axis=-1, keepdims=True).argmin(axis=0, keepdims=True)
    return shared + projected(rest, np.take_along_axis(tries, best, 0)[0])


def attention(queries, keys, values, scale, softcap, window, dtype):
    """One whole sequence; arrays are [tokens, heads, head_dim]."""
    sharing = queries.shape[1] // keys.shape[1]
    types = ("float32", "rotated int8") if dtype == "k16v8" else (dtype, dtype)
    keys, values = (as_cached(x, own).repeat(sharing, axis=1) for x, own in zip((keys, values), types, strict=True))
    scores = np.einsum("qhd,khd->hqk", queries, keys, optimize=True) * scale
    scores = np.tanh(scores / softcap) * softcap if softcap else scores
    back = np.subtract.outer(np.arange(len(keys)), np.arange(len(keys)))
    scores = np.where((back >= 0) & (back <= (len(keys) if window is None else window)), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, values, optimize=True).reshape(len(keys), -1)


def scattered_tables(lengths, random):
    counts = [ceil_div(length, PAGE_SIZE) for length in lengths]
    return random.permutation(sum(counts)).astype(np.int32), np.cumsum([0, *counts[:-1]]).astype(np.int32)


def attend_op(heads, kv_heads, head_dim, softcap, window, dtype):
    query, key, value = (ops.Rows(name, n * head_dim) for name, n in (("q", heads), ("k", kv_heads), ("v", kv_heads)))
    cache = ops.Cache("cache", kv_heads, head_dim, dtype)
    return ops.Attend((ops.Rows("y", query.width),), query, key, value, cache, 0.3, softcap, window)


def attend_in_steps(kernels, name, op, sequences, random):
    """Mix random chunks of the sequences in each step, on scattered pages that start full of NaN."""
    tables, starts = scattered_tables([len(queries) for queries, *_ in sequences], random)
    page = PanelLayout().page(op.cache)
    cache = aligned(np.full((len(tables), page.nbytes), 255, np.uint8).view(page.dtype).reshape(-1, *page.shape))
    results = [[] for _ in sequences]
    while step := [
        (number, position)
        for number, (own, (queries, *_)) in enumerate(zip(results, sequences, strict=True))
        for position in range(len(own), min(len(own) + random.choice([1, 1, 5, 21, 70]), len(queries)))
    ]:
        numbers, positions = np.array(step, np.int32).T
        qkv = [np.stack([sequences[n][part][p].ravel() for n, p in step]) for part in range(len(sequences[0]))]
        output = kernels.call(name, [*qkv, cache, positions, starts[numbers], tables], qkv[0].shape)
        for number, row in zip(numbers, output, strict=True):
            results[number].append(row)
    return [np.stack(own) for own in results]


def aligned(array):
    copy = reserve(array.shape, array.dtype.name)
    copy[...] = array
    return copy


class HalvedDot(isa.X86NibbleDot):
    """Runs each AVX-512 instruction as two of AVX2, which saturate and wrap as it does."""

    def translate(self, table, indices):
        return self._by_halves(lambda half: isa.X86NibbleDot().translate(table, half), indices)

    def add(self, total, weights, inputs):
        return self._by_halves(isa.X86NibbleDot().add, total, weights, inputs)

    def finish(self, total):
        return self._by_halves(isa.X86NibbleDot().finish, total)

    def multiply(self, total, factors):
        return self._by_halves(isa.X86NibbleDot().multiply, total, factors)

    def _by_halves(self, function, *vectors):
        vectors = [let(x) for x in vectors]
        halves = [function(*(take_lanes(x, i * lanes_of(x) // 2, lanes_of(x) // 2) for x in vectors)) for i in range(2)]
        return shuffle(halves, range(2 * lanes_of(halves[0])))


def runnable(instructions):
    if instructions.needs.unmet() is None:
        return instructions
    host = next(other for other in isa.INSTRUCTION_SETS if other.needs.unmet() is None)
    dots = {format: isa.PortableDot(dot.unsigned) for format, dot in instructions.dots.items()}
    if instructions is isa.AVX512 and host is isa.AVX2:
        dots[Packing.PLANES] = dots[Packing.NIBBLES] = HalvedDot()
    return dataclasses.replace(
        host, lanes=instructions.lanes, accumulators=instructions.accumulators, tiles=instructions.tiles, dots=dots
    )


def build_library(target, named_ops, path):
    builder = relax.BlockBuilder()
    for name, op in named_ops.items():
        builder.add_func(target.kernel(op, MAX_TOKENS).with_attr("global_symbol", name), name)
    with builder.function("step", [unused := relax.Var("x", relax.TensorType((1,), "float32"))]):
        builder.emit_func_output(unused)
    target.build(builder.get(), path)
    return path


class Kernels:
    def __init__(self, path, threads=2):
        self._library = native.load_library(path.read_bytes(), str(path))
        self.pool = ThreadPool(self._library, threads)

    def call(self, name, inputs, output_shape):
        """The result is followed by a guard row, which must stay as it was."""
        output = aligned(np.full((output_shape[0] + 1, output_shape[1]), np.nan, np.float32))
        arguments = [x if x.ctypes.data % 64 == 0 and x.flags.c_contiguous else aligned(x) for x in inputs]
        self._run(name, [*arguments, output[:-1]])
        assert np.isnan(output[-1]).all()
        return output[:-1]

    def _run(self, name, arrays):
        self.pool.attach()
        self._library.module.get_function(name, True)(*map(native.share, arrays))

    def close(self):
        self.pool.close()
