"""Generate a program's kernels for one target, or take them from the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from precast.compiler.cache.entries import Entry
from precast.compiler.cache.toolchain import toolchain
from precast.compiler.lower.calls import list_calls
from precast.compiler.lower.emit import emit_module
from precast.compiler.lower.program import Program
from precast.compiler.plan.reference_kernels import REFERENCE, ReferenceKernels
from precast.compiler.progress import Progress
from precast.targets.cpu.separate import SeparateKernels
from precast.targets.cpu.target import CpuTarget
from precast.targets.interface import Dump, Target


@dataclass(frozen=True)
class Library:
    """A target's shared library, the bytes of each scratch buffer that its `step` takes, and that step's calls."""

    target: Target
    file: str  # in the plan
    code: bytes
    scratch: tuple[int, ...]
    calls: bytes  # a `CallList` as JSON

    @property
    def calls_file(self) -> str:
        return f"calls/{self.target.name}.json"


def generate_code(program: Program, target: Target, folder: Path, progress: Progress, dump: Dump | None) -> Library:
    """Return the target's library for the plan in `folder`. With `dump`, the passes run even if it is cached."""
    file = f"kernels/{target.name}.so"

    def build() -> tuple[bytes, tuple[int, ...], bytes]:
        (folder / file).parent.mkdir(exist_ok=True)
        builder = target
        if isinstance(target, CpuTarget):
            builder = (ReferenceKernels if target is REFERENCE else SeparateKernels)(target.isa, _fetch_object)
            if dump:  # the module that is built has only their signatures
                dump("kernels", emit_module(program, target).script())
        module = builder.legalize(emit_module(program, builder))
        calls = msgspec.json.encode(list_calls(program, module))
        scratch = builder.build(module, folder / file, dump)
        return (folder / file).read_bytes(), scratch, calls

    # Weights are arguments of `step`, so they are no part of the key.
    key = (repr(target), target.needs, program.limits(target.limits), toolchain([target.name]), repr(program.calls))
    entry = Entry("kernels", tuple[bytes, tuple[int, ...], bytes], *key)
    return Library(target, file, *entry.fetch(build, progress, rebuild=dump is not None))


def _fetch_object(name: str, make: Callable[[], bytes]) -> bytes:
    return Entry("objects", bytes, name).fetch(make, Progress(visible=False))
