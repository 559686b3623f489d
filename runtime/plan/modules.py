"""Which of a checkpoint's modules each matrix of a plan is, so that an adapter's factors can be given to its kernel."""

import msgspec
from msgspec import Struct

from precast.runtime.errors import PlanError
from precast.runtime.plan.folder import Plan

FILE = "calls/modules.json"


class ModuleRows(Struct, frozen=True):
    """The outputs of a module that one matrix holds. A fused projection is shared out among several."""

    name: str  # as in transformers
    outputs: int  # of the whole module
    runs: tuple[tuple[int, int], ...]  # the start and stop of each run of those, in the matrix's order
    output_scales: str | None = None  # the initializer that its product must still be multiplied by

    @property
    def count(self) -> int:
        return sum(stop - start for start, stop in self.runs)


class Matmul(Struct, frozen=True):
    """One call of a matmul kernel. Weights go by their places in a layout's `weights`."""

    matrices: tuple[int, ...]  # in the order that the kernel takes them
    modules: tuple[ModuleRows | None, ...]  # for each of those
    inputs: int
    norm: int | None  # the scale of the RMS norm that the kernel applies to its input
    epsilon: float


def read_matmuls(plan: Plan) -> list[Matmul]:
    """Return the matmuls that can take adapters, or raise if the plan has none."""
    plan.require_task("generate")
    if FILE not in plan.manifest.files:
        raise PlanError(
            f"{plan.path} is from an earlier Precast, and cannot take adapters. Compile it again from its model."
        )
    if not (matmuls := msgspec.json.decode(plan.read(FILE), type=list[Matmul])):
        raise PlanError(
            f"{plan.path} cannot take adapters: its graph does not say which modules its matrices are, as one from "
            "another exporter or an earlier Precast does not. Compile it again from its checkpoint."
        )
    return matmuls
