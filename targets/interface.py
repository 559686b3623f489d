"""All that the compiler knows of a target."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import tvm
from numpy.typing import NDArray

from precast.quantize.weight import Weight
from precast.runtime.plan.manifest import TensorType
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.system.hardware import Needs
from precast.targets.ops import Cache, MatrixOperand, Op

Dump = Callable[[str, str], None]
"""`dump(name, text)` is given the IR as text after the pass of that name."""


class Layout(Protocol):
    """How a target's kernels expect weights and cached keys to lie in memory."""

    name: str
    version: int

    def matrix_tensors(self, matrix: MatrixOperand) -> list[TensorType]:
        """Return the types of the tensors that `pack` makes of this matrix."""

    def pack(self, matrix: MatrixOperand, weight: Weight) -> list[NDArray[Any]]:
        """Rearrange weights for the kernels, losing nothing."""

    def unpack(self, matrix: MatrixOperand, tensors: list[NDArray[Any]]) -> Weight:
        """Return the weights that `pack` was given."""

    def page(self, cache: Cache) -> TensorType:
        """Return the type of one page of one layer's KV cache."""


class Target(Protocol):
    """Kernels, their layout and the toolchain that builds them, for one kind of hardware."""

    @property
    def name(self) -> str:
        """The target's name, as given to `--target`."""

    @property
    def needs(self) -> Needs:
        """What a machine must have to run the kernels."""

    @property
    def layout(self) -> Layout:
        """The layout that the kernels read. Targets with the same layout share a weights file."""

    @property
    def limits(self) -> StepLimits:
        """The most that one step may hold."""

    @property
    def entries(self) -> tuple[str, ...]:
        """The library's entry points: `step`, and those of `entry_kernels`."""

    def scratch(self, op: Op, max_tokens: int) -> list[TensorType]:
        """Return the types of the working memory that the operation's kernel takes after its outputs."""

    def check_toolchain(self) -> None:
        """Raise, with the command that installs it, if something that `build` needs is missing."""

    def kernel(self, op: Op, max_tokens: int) -> tvm.tirx.PrimFunc:
        """Return the operation's kernel, for steps of up to `max_tokens`. It takes inputs, outputs, scratch."""

    def entry_kernels(self, vocab_size: int) -> dict[str, tvm.tirx.PrimFunc]:
        """Return the library's functions besides `step`, such as those that sample, by the runtime's names for them."""

    def legalize(self, module: tvm.IRModule) -> tvm.IRModule:
        """Return a module in which every Relax operator is a call of a kernel. It is what `build` does first."""

    def build(self, module: tvm.IRModule, library: Path, dump: Dump | None = None) -> tuple[int, ...]:
        """Compile a Relax module into a shared library, and return the sizes of any scratch that `step` takes.

        `dump` is given the module as emitted, and then after each Relax pass.
        """
