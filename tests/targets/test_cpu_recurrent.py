"""Each instruction set's recurrent kernels against NumPy, and against themselves when sequences are cut and mixed."""

import numpy as np
import pytest
import qemu
from hypothesis import given, settings
from hypothesis import strategies as st
from large import by_default
from recurrences import convolve_op, expected, scan_op
from single_kernels import Kernels, aligned, build_library, runnable

from precast.targets import ops
from precast.targets.cpu import isa
from precast.targets.cpu.target import CpuTarget

OPS = {
    "convolve": convolve_op(301, 4),
    "delta_rule": scan_op(6, 2, 20, 40, delta=True, tiled=True),
    "selective_scan": scan_op(4, 2, 16, 32, delta=False),
}
SETS = by_default([isa.AVX2, isa.ARM64], isa.INSTRUCTION_SETS[1:])  # the plans of other tests have this CPU's own
SLOTS = 16
seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module", params=SETS, ids=lambda instructions: instructions.name)
def kernels(request, once):
    """The two AVX-512 targets differ only in their integer matmuls."""
    under_qemu = request.param is isa.ARM64 and isa.ARM64.needs.unmet()
    if under_qemu and not qemu.AVAILABLE:
        pytest.skip("needs qemu-aarch64 and an Arm C library: apt-get install qemu-user libc6-arm64-cross")
    target = CpuTarget(request.param if under_qemu else runnable(request.param))
    library = once(f"recurrent-{request.param.name}.so", lambda path: build_library(target, OPS, path))
    loaded = qemu.ArmKernels(library, once("arm-host", qemu.build_host)) if under_qemu else Kernels(library)
    yield loaded
    loaded.close()


def random_constants(op, random):
    arrays = {x.name: random.normal(size=x.shape) for x in ops.inputs(op) if isinstance(x, ops.Array)}
    if "rate" in arrays:
        arrays["rate"] = -np.exp(2 * arrays["rate"] - 2)
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def random_rows(op, tokens, random):
    """The steps range from those that keep the state for thousands of tokens to those that wipe it."""
    rows = {x.name: random.normal(size=(tokens, x.width)) for x in ops.inputs(op) if isinstance(x, ops.Rows)}
    return {name: (array * (6 if name == "dt" else 1)).astype(np.float32) for name, array in rows.items()}


def new_state(op):
    """A slot that is read before it is written gives NaN."""
    state = aligned(np.full((SLOTS, *op.state.shape), np.nan, np.float32))
    state[0] = 0
    return state


def step(kernels, name, constants, state, segments):
    """Run segments of (rows, the slot to read, the slot to write after each token), and return each one's results."""
    op = OPS[name]
    lengths = [len(writes) for *_, writes in segments]
    reads = [[read] + [-1] * (len(writes) - 1) for _, read, writes in segments]
    given = constants | {key: np.concatenate([rows[key] for rows, *_ in segments]) for key in segments[0][0]}
    given[op.state.name] = state
    given[ops.STATE_READS.name] = np.concatenate(reads).astype(np.int32)
    given[ops.STATE_WRITES.name] = np.concatenate([writes for *_, writes in segments]).astype(np.int32)
    results = kernels.call(name, [given[x.name] for x in ops.inputs(op)], (sum(lengths), op.outputs[0].width))
    return np.split(results, np.cumsum(lengths)[:-1])


def whole(kernels, name, constants, rows):
    tokens = len(next(iter(rows.values())))
    return step(kernels, name, constants, new_state(OPS[name]), [(rows, 0, [-1] * (tokens - 1) + [1])])[0]


@pytest.mark.parametrize("name", OPS)
@settings(max_examples=6)
@given(tokens=st.integers(1, 90), seed=seeds)
def test_a_sequence_matches_numpy(kernels, name, tokens, seed):
    random = np.random.default_rng(seed)
    constants, rows = random_constants(OPS[name], random), random_rows(OPS[name], tokens, random)
    actual = whole(kernels, name, constants, rows)
    np.testing.assert_allclose(actual, expected(OPS[name], constants | rows), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", OPS)
@settings(max_examples=10)
@given(lengths=st.lists(st.integers(1, 30), min_size=1, max_size=4), seed=seeds)
def test_any_cuts_batches_and_snapshots_give_the_same_bits(kernels, name, lengths, seed):
    """A sequence goes on from its last token's slot, or is rolled back to a snapshot within its last segment."""
    op, random = OPS[name], np.random.default_rng(seed)
    constants = random_constants(op, random)
    sequences = [random_rows(op, length, random) for length in lengths]
    alone = [whole(kernels, name, constants, rows) for rows in sequences]
    state = new_state(op)
    places = dict.fromkeys(range(len(lengths)), (0, 0))  # each unfinished sequence's position, and its slot
    while places:
        free = list(random.permutation(sorted(set(range(1, SLOTS)) - {slot for _, slot in places.values()})))
        batch = random.permutation(list(places))[: random.integers(1, len(places) + 1)]
        segments = []
        for number in batch:
            start, read = places[number]
            count = min(random.choice([1, 1, 2, 5, 17]), lengths[number] - start)
            writes = [-1] * count
            writes[random.integers(count)] = free.pop()
            writes[-1] = read if read and random.random() < 0.5 else free.pop()
            rows = {key: array[start : start + count] for key, array in sequences[number].items()}
            segments.append((rows, read, writes))
        untouched = sorted(set(range(SLOTS)) - {slot for *_, writes in segments for slot in writes})
        before = state[untouched].tobytes()
        results = step(kernels, name, constants, state, segments)
        assert state[untouched].tobytes() == before
        for number, (*_, writes), result in zip(batch, segments, results, strict=True):
            start, _ = places.pop(number)
            assert result.tobytes() == alone[number][start : start + len(result)].tobytes()
            kept = random.choice([i for i, slot in enumerate(writes) if slot > 0])
            if start + kept + 1 < lengths[number]:
                places[number] = (start + kept + 1, writes[kept])
