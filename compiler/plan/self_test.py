"""Record what each kind of kernel should compute, for the targets that prove themselves when they are loaded.

The values come from the portable CPU kernels, which any build machine can run and which give the same bits on all of
one architecture. So a new operation or weight format is covered as soon as a CPU has it.
"""

import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from precast.compiler.lower.emit import constant_tensors
from precast.compiler.lower.program import Program
from precast.compiler.plan.files import write_files, write_manifest
from precast.compiler.plan.kernels import generate_code
from precast.compiler.plan.reference_kernels import REFERENCE
from precast.compiler.plan.writer import describe_target
from precast.compiler.progress import Progress
from precast.runtime.executor import native
from precast.runtime.executor.cpu.memory import HostMemory
from precast.runtime.executor.cpu.threads import ThreadPool
from precast.runtime.executor.self_test import Loaded, run_case
from precast.runtime.plan.calls import CallList
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import FileInfo, Manifest
from precast.runtime.plan.self_test import FILE, Case, Phase, to_bfloat16
from precast.runtime.system import hardware
from precast.targets import ops
from precast.targets.interface import Layout

SHORT_PROMPT = 3  # for an operation that treats each token by itself
LONG_PROMPT = 37  # for one that mixes tokens: it ends inside the third page
SHORT_TEXTS = 3  # after an encoder's first, since each may give only one number


def write_self_test(folder: Path, program: Program) -> None:
    """Add the cases to the plan in `folder`, if any of its targets runs them."""
    manifest = Plan(folder).manifest
    if not any(target.needs.is_self_tested for target in manifest.targets):
        return
    with tempfile.TemporaryDirectory() as scratch:
        reference = generate_code(program, REFERENCE, Path(scratch), Progress(visible=False), None)
    library = native.load_library(reference.code, FileInfo.of(reference.code).xxh3)
    target = describe_target(reference, program)
    calls = msgspec.json.decode(reference.calls, type=CallList)
    stored = np.memmap(folder / manifest.layouts[target.layout].file, np.uint8, "r")
    cases = []
    with closing(ThreadPool(library, hardware.usable_cpus())):
        for number in _first_of_each_kind(program):
            case = _make_case(program, number, manifest, calls, REFERENCE.layout)
            loaded = Loaded(manifest, target, calls, library, stored, HostMemory())
            for _, phase, results in run_case(loaded, case, [1]):
                case.phases[phase].expected.update({name: to_bfloat16(x) for name, x in results.items()})
            cases.append(case)
    content = msgspec.msgpack.encode(cases)
    write_files(folder, {FILE: content})
    files = dict(sorted({**manifest.files, FILE: FileInfo.of(content)}.items()))
    write_manifest(folder, msgspec.structs.replace(manifest, files=files))


def _first_of_each_kind(program: Program) -> list[int]:
    """Return the first operation of each set that differ only in their operands' names."""
    firsts: dict[str, int] = {}
    for number, op in enumerate(program.calls):
        firsts.setdefault(repr(ops.anonymous(op)), number)
    return list(firsts.values())


def _make_case(program: Program, number: int, manifest: Manifest, calls: CallList, layout: Layout) -> Case:
    """Return an operation's case, with random inputs and no results yet."""
    random = np.random.RandomState(number)  # whose numbers no NumPy release changes
    op = program.calls[number]
    state = {x for x in ops.inputs(op) if isinstance(x, ops.Cache)}
    writer = next((i for i in range(number) if state and state.intersection(ops.inputs(program.calls[i]))), None)
    numbers = (number,) if writer is None else (writer, number)
    outputs = tuple(x.name for x in (manifest.outputs if op is program.calls[-1] else op.outputs))
    span = calls.select(numbers, outputs)
    phases = []
    for start, length in _phases(op, manifest):
        lengths = {"num_tokens": length, "num_logits": min(length, SHORT_PROMPT) if manifest.state else 1}
        inputs = {}
        for name in span.inputs:
            rows, width = span.values[name].shape
            values = random.uniform(-1, 1, (lengths[str(rows)], int(width))).astype(np.float32)
            if isinstance(op, ops.MoE) and name == op.routing.name:  # each token has exactly `top_k` experts
                values = np.where(values.argsort(kind="stable").argsort() < op.top_k, 1 + values / 2, np.float32(0))
            inputs[name] = to_bfloat16(values)
        tokens = random.randint(0, manifest.vocab_size, length).tolist()
        phases.append(Phase(start, tokens, lengths["num_logits"], inputs, {}))
    return Case(numbers, outputs, _even_scales(program, op, layout), tuple(phases))


def _phases(op: ops.Op, manifest: Manifest) -> list[tuple[int, int]]:
    """Return the first position and the length of each of a case's steps."""
    has_positions = any(isinstance(x, ops.Indices) and x != ops.TOKENS for x in ops.inputs(op))
    prompt = max(min(LONG_PROMPT if has_positions else SHORT_PROMPT, manifest.max_context - 1), 1)
    if manifest.state:
        return [(0, prompt), (prompt, 1)] if prompt < manifest.max_context else [(0, prompt)]
    return [(0, prompt)] + [(0, 1)] * (0 if has_positions else SHORT_TEXTS)


def _even_scales(program: Program, op: ops.Op, layout: Layout) -> dict[int, bytes]:
    """Return stand-ins for the norm and the smoothing that scale a matmul's inputs, by their places among the weights.

    A trained scale can lift a feature that is always faint a hundredfold. Under random inputs that feature would drown
    its neighbours when they are quantized, and correct kernels would disagree.
    """
    scaled: list[ops.Operand] = [matrix for matrix in ops.matrices(op) if matrix.format.is_rotated]
    if isinstance(op, ops.Linear) and op.norm:
        scaled.append(op.norm.scale)
    replaced = {}
    end = 0
    for constant in program.constants if scaled else ():
        tensors = constant_tensors(constant, layout)
        end += len(tensors)
        if constant in scaled:  # matrices that share an input also share its smoothing, their last tensor
            values = np.random.RandomState(len(tensors[-1].shape)).uniform(0.5, 1.5, tensors[-1].shape)
            replaced[end - 1] = values.astype(tensors[-1].dtype).tobytes()
    return replaced
