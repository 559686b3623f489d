"""What a CUDA and a ROCm target have in common: every kernel, and most of the build."""

import math
import platform
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.s_tir import dlight

from precast.runtime.plan.manifest import TensorType
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.system.hardware import Needs
from precast.targets import ops
from precast.targets.catalog import NEEDS
from precast.targets.codegen.passes import DISABLED_PASSES, PASS_CONFIG, relax_pipeline
from precast.targets.codegen.tir import Arguments, build_kernel
from precast.targets.gpu import adapters, attention, linear, moe, recurrent, rowwise, sample, whole_texts
from precast.targets.gpu.device import Vendor
from precast.targets.gpu.scratch import pass_in_scratch
from precast.targets.gpu.tiles import Tiles
from precast.targets.interface import Dump, Layout
from precast.targets.layout.panels import PanelLayout


@dataclass(frozen=True)
class GpuTarget(ABC):
    """The part of a `Target` that is the same for every vendor."""

    name: str
    gpu: str  # the vendor's name for the architecture
    vendor: Vendor
    tiles: Tiles = field(default=Tiles(), kw_only=True)
    backend_unrolls = False  # whether loops may be left for the backend to unroll, which is quicker
    entries = ("step", "sample", "feed", "adapt")
    limits = StepLimits(max_tokens=2048, max_sequences=1024, max_logits=1024)

    @property
    def needs(self) -> Needs:
        return NEEDS[self.name]

    @property
    def layout(self) -> Layout:
        return PanelLayout()

    def scratch(self, op: ops.Op, max_tokens: int) -> list[TensorType]:
        if isinstance(op, ops.Attend):
            return attention.scratch(op, self.vendor, self.tiles, max_tokens)
        if isinstance(op, ops.Linear | ops.HeadLinear):
            return linear.scratch(op, self.vendor, self.tiles, max_tokens)
        return moe.scratch(op, self.vendor, self.tiles, max_tokens) if isinstance(op, ops.MoE) else []

    def kernel(self, op: ops.Op, max_tokens: int) -> tirx.PrimFunc:
        def body(args: Arguments) -> None:
            match op:
                case ops.Linear():
                    linear.linear(op, args, self.vendor, self.tiles)
                case ops.HeadLinear():
                    linear.head_linear(op, args, self.vendor, self.tiles)
                case ops.MoE():
                    moe.moe(op, args, self.vendor, self.tiles)
                case ops.Attend():
                    attention.attend(op, args, self.vendor, self.tiles, max_tokens)
                case _:
                    _KERNELS[type(op)](op, args, self.vendor)

        scratch = self.scratch(op, max_tokens)
        return build_kernel(op, self.layout, body, scratch[:-1] if isinstance(op, ops.Linear) else scratch)

    def entry_kernels(self, vocab_size: int) -> dict[str, tirx.PrimFunc]:
        return {
            "sample": sample.sample_kernel(self.vendor, vocab_size),
            "feed": sample.feed_kernel(self.vendor, vocab_size),
            "adapt": adapters.adapt_kernel(self.vendor),
        }

    def legalize(self, module: tvm.IRModule) -> tvm.IRModule:
        return relax.transform.LegalizeOps(_SINGLE_LAUNCHES)(module)

    def build(self, module: tvm.IRModule, library: Path, dump: Dump | None = None) -> tuple[int, ...]:
        scratch: list[int] = []
        host = {"kind": "llvm", "mtriple": f"{platform.machine()}-unknown-linux-gnu"}
        pipeline = relax_pipeline(
            legalize=_SINGLE_LAUNCHES,
            schedule=[dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())],
            after_planning=[pass_in_scratch(scratch.extend)],
            dump=dump,
        )
        config = {**PASS_CONFIG, "tirx.UnrollLoop": {"explicit_unroll": not self.backend_unrolls}}
        # The kernels place their own barriers.
        with tvm.transform.PassContext(config=config, disabled_pass=[*DISABLED_PASSES, "s_tir.ThreadSync"]):
            self.compile(module, tvm.target.Target(self.target_options(), host=host), pipeline, library)
        return tuple(scratch)

    @abstractmethod
    def target_options(self) -> dict[str, Any]:
        """Return TVM's description of the GPU."""

    @abstractmethod
    def compile(
        self, module: tvm.IRModule, target: tvm.target.Target, pipeline: tvm.transform.Pass, library: Path
    ) -> None:
        """Build the module, and write a library that holds the GPU's machine code."""


_KERNELS: dict[type, Any] = {
    ops.Embed: rowwise.embed,
    ops.Map: rowwise.map_rows,
    ops.Normalize: rowwise.normalize,
    ops.Rotate: rowwise.rotate,
    ops.Sinusoid: rowwise.sinusoid,
    ops.Route: moe.route,
    ops.Convolve: recurrent.convolve,
    ops.Scan: recurrent.scan,
    ops.GatherRows: rowwise.gather_rows,
    ops.AttendWhole: whole_texts.attend_whole,
    ops.Pool: whole_texts.pool,
}


def _mean(builder: relax.BlockBuilder, call: Any) -> Any:
    (x,) = call.args
    axes = [int(axis) for axis in call.attrs.axis]
    count = math.prod(int(x.ty.shape[axis]) for axis in axes)
    return relax.op.sum(x, axes, keepdims=bool(call.attrs.keepdims)) / relax.const(float(count))


def _log_softmax(builder: relax.BlockBuilder, call: Any) -> Any:
    (x,) = call.args
    axis = int(call.attrs.axis)
    shifted = builder.normalize(x - relax.op.max(x, axis, keepdims=True))
    return shifted - relax.op.log(relax.op.sum(relax.op.exp(shifted), axis, keepdims=True))


_SINGLE_LAUNCHES = {
    "relax.mean": _mean,
    "relax.nn.log_softmax": _log_softmax,
    "relax.nn.softmax": lambda builder, call: relax.op.exp(_log_softmax(builder, call)),
}
"""TVM's own kernels for these operators allocate between their launches, so they are spelled in simpler operators."""
