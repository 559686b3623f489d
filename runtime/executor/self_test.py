"""Compare each kind of kernel with values from the build, before a plan answers on a GPU or on Arm.

Sequences do not affect each other, so many copies of a case's one sequence must all give its values. That takes a
short case through the code for each size of step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from precast.runtime.errors import EngineError, PlanError
from precast.runtime.executor.calls import CallRunner, Memory, Placed
from precast.runtime.executor.cpu.memory import HostMemory
from precast.runtime.executor.cpu.threads import ThreadPool
from precast.runtime.executor.interface import StepInputs
from precast.runtime.executor.native import Library
from precast.runtime.executor.step import Segment
from precast.runtime.plan.cache_costs import state_tensors
from precast.runtime.plan.cache_size import CacheSize
from precast.runtime.plan.calls import STATE, WEIGHTS, CallList, Span
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import Manifest, StoredTensor, TargetInfo
from precast.runtime.plan.self_test import FILE, Case, from_bfloat16

GPU_COPIES = (1, 4, 12, 24)  # which, of 1 and of 3 tokens, make a step for each of a matmul's tiles
CPU_COPIES = (1, 4)
MAX_TOKENS = 160  # in a step
RUN = 32  # neighbouring outputs, whose error is measured together
TOLERANCE = 0.2  # 8-bit activations cost up to 0.1, and two lanes that are swapped about 0.35


@dataclass(frozen=True)
class Loaded:
    """A target's kernels and weights, and the memory of the device that runs them."""

    manifest: Manifest
    target: TargetInfo
    calls: CallList
    library: Library
    stored: NDArray[np.uint8]  # the weights file
    memory: Memory


class SelfTest:
    """The cases for a target's kernels, or for those that `span` calls. Other CPUs and earlier plans have none."""

    def __init__(self, plan: Plan, target: TargetInfo, span: Span | None = None) -> None:
        self._plan = plan
        self._target = target
        self._cases: list[Case] = []
        if target.needs.is_self_tested and FILE in plan.manifest.files:
            self._calls = CallList.of(plan, target)
            wanted = {call.kernel for call in span.calls} if span else None
            for case in msgspec.msgpack.decode(plan.read(FILE), type=list[Case]):
                if wanted is None or any(call.kernel in wanted for call in self._calls.operations[case.operations[-1]]):
                    self._cases.append(case)

    @property
    def tensors(self) -> list[StoredTensor]:
        """The parts of the weights file that the cases read."""
        layout = self._plan.manifest.layouts[self._target.layout]
        spans = (self._calls.select(case.operations, case.outputs) for case in self._cases)
        return [tensor for span in spans for tensor in span.weights(layout).values()]

    def __bool__(self) -> bool:
        return bool(self._cases)

    def run(
        self,
        library: Library,
        stored: NDArray[np.uint8],
        memory: Memory,
        freeing: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """Raise a `PlanError` that names the first kernel to be wrong. Each case allocates within `freeing()`."""
        for case in self._cases:
            loaded = Loaded(self._plan.manifest, self._target, self._calls, library, stored, memory)
            kernel = " + ".join(dict.fromkeys(x.kernel for x in self._calls.operations[case.operations[-1]]))
            try:
                with freeing():
                    fault = self._find_fault(loaded, case)
            except EngineError as error:
                raise self.refusal(kernel, f"could not be run ({error})") from error
            if fault:
                raise self.refusal(kernel, fault)

    def run_on_cpu(self, library: Library, stored: NDArray[np.uint8], threads: int) -> None:
        """Run in the host's memory, on threads that no other plan is using."""
        if self._cases:
            with closing(ThreadPool(library, threads)):
                self.run(library, stored, HostMemory())

    def refusal(self, kernel: str, fault: str) -> PlanError:
        """Return the error for a kernel that has a fault."""
        other = "cpu" if self._target.needs.gpu else "cpu-portable"
        return PlanError(
            f"{self._target.name} fails its self-test on this machine: the kernel {kernel} {fault}. "
            f"Please report this. Meanwhile, use --target {other}, which "
            f"`precast compile {self._plan.path} --target {other}` adds to the plan."
        )

    def _find_fault(self, loaded: Loaded, case: Case) -> str | None:
        limits = self._target.limits
        first = case.phases[0]
        most = min(min(MAX_TOKENS, limits.max_tokens) // len(first.tokens), limits.max_logits // first.num_logits)
        counts = [x for x in (GPU_COPIES if self._target.needs.gpu else CPU_COPIES) if x <= max(most, 1)]
        for copies, number, results in run_case(loaded, case, counts):
            phase = case.phases[number]
            for name, actual in results.items():
                expected = from_bfloat16(phase.expected[name])
                # A few numbers may all be small by chance, so they are held against those of every phase.
                typical = (
                    from_bfloat16(b"".join(x.expected[name] for x in case.phases)) if len(expected) < RUN else expected
                )
                if not (error := worst_error(expected, actual, typical)) < TOLERANCE:
                    size = f"a step of {copies} x {len(phase.tokens)} tokens"
                    return f"is off by {error:.0%} for {size}" if np.isfinite(error) else f"gives NaN for {size}"
        return None


def run_case(loaded: Loaded, case: Case, counts: Sequence[int]) -> Iterator[tuple[int, int, dict[str, NDArray[Any]]]]:
    """Run each phase for each count of copies of the sequence. Yield the count, the phase's number and its results."""
    manifest = loaded.manifest
    memory = loaded.memory
    span = loaded.calls.select(case.operations, case.outputs)
    pages = -(-sum(len(phase.tokens) for phase in case.phases) // manifest.page_size)
    most = max(counts)
    inputs = StepInputs(manifest, loaded.target.limits)
    capacities = {
        "num_tokens": most * len(case.phases[0].tokens),
        "num_logits": most * case.phases[0].num_logits,
        "num_table_entries": most * pages,
    }
    given = _place_constants(loaded, case, span, CacheSize(most * pages, {}, most))
    for x in (*manifest.inputs, *manifest.outputs):
        given[x.name] = Placed(memory.allocate(Placed(0, x.shape, x.dtype).type(capacities).nbytes), x.shape, x.dtype)
    runner = CallRunner(span, loaded.library, memory, capacities).connect(given)
    for copies in counts:
        for number, phase in enumerate(case.phases):
            step = [
                Segment(
                    phase.start,
                    phase.tokens,
                    range(copy * pages, (copy + 1) * pages) if manifest.state else (),
                    phase.num_logits,
                    state_read=copy + 1 if phase.start else 0,
                    state_writes={phase.start + len(phase.tokens): copy + 1},
                )
                for copy in range(copies)
            ]
            used = inputs.fill(step)
            lengths = inputs.named_lengths(used) | {"num_table_entries": most * pages}
            for name, length in used.items():
                memory.upload(given[name].address, inputs.arrays[name][:length])
            rows = {name: np.tile(from_bfloat16(content), copies) for name, content in phase.inputs.items()}
            runner.write(
                {name: x.reshape(runner.placed[name].type(lengths).shape) for name, x in rows.items()}, lengths
            )
            runner.run(lengths)
            yield copies, number, runner.read(case.outputs, lengths)


def _place_constants(loaded: Loaded, case: Case, span: Span, size: CacheSize) -> dict[str, Placed]:
    """Give the device a case's weights, and state for it whose first entry is zeros."""
    memory = loaded.memory
    layout = loaded.manifest.layouts[loaded.target.layout]
    placed = {}
    for number, x in span.weights(layout).items():
        if number in case.replaced:
            address = memory.allocate(x.nbytes)
            memory.upload(address, np.frombuffer(case.replaced[number], np.uint8))
        else:
            address = memory.hold(loaded.stored[x.offset : x.offset + x.nbytes])
        placed[f"{WEIGHTS}.{number}"] = Placed(address, x.shape, x.dtype)
    state = state_tensors(loaded.manifest, layout, size)
    for number in span.fields(STATE):
        kind = state[number]
        placed[f"{STATE}.{number}"] = own = Placed(memory.allocate(kind.nbytes), kind.shape, kind.dtype)
        zeros = np.zeros(kind.shape[1:], kind.dtype)
        memory.upload(own.address, zeros)
        memory.wait()
    return placed


def worst_error(expected: NDArray[np.float32], actual: NDArray[Any], typical: NDArray[np.float32]) -> float:
    """Return the largest RMS error of a run in any copy, over the larger of that run's RMS and `typical`'s."""
    known = np.isfinite(expected)  # random inputs may lie outside a function's domain
    wanted = np.where(known, expected, 0).astype(np.float64)
    floor = max(np.square(np.nan_to_num(typical, posinf=0, neginf=0), dtype=np.float64).mean(), 1e-30)
    starts = np.arange(max(len(wanted) // RUN, 1)) * RUN  # the last run takes what is over
    sizes = np.maximum(np.add.reduceat(np.square(wanted), starts), floor * np.diff(starts, append=len(wanted)))
    with np.errstate(all="ignore"):
        errors = (np.square(np.where(known, copy - wanted, 0)) for copy in actual.reshape(-1, len(wanted)))
        return float(np.sqrt(np.max([np.add.reduceat(x, starts) / sizes for x in errors])))
