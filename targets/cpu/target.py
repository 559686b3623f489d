"""A CPU target: the kernels of this folder, built by LLVM for one instruction set."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx

from precast.runtime.plan.manifest import TensorType
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.system.hardware import Needs
from precast.targets import ops
from precast.targets.codegen import toolchain
from precast.targets.codegen.passes import DISABLED_PASSES, IDLE_ON_CPU, PASS_CONFIG, relax_pipeline
from precast.targets.codegen.tir import Arguments, build_kernel
from precast.targets.cpu import moe, rowwise, whole_texts
from precast.targets.cpu.attention import attend
from precast.targets.cpu.convolution import convolve
from precast.targets.cpu.head_linear import head_linear
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.latent_attention import attend_latent
from precast.targets.cpu.linear import linear
from precast.targets.cpu.rotated_embedding import embed_rotated
from precast.targets.cpu.sample import SAMPLE_ENTRY, sample_kernel
from precast.targets.cpu.scan import scan
from precast.targets.interface import Dump, Layout
from precast.targets.layout.panels import PanelLayout


@dataclass(frozen=True)
class CpuTarget:
    """The `Target` for one instruction set."""

    isa: InstructionSet
    entries = ("step", SAMPLE_ENTRY)
    # 256 tokens bring prefill to full speed, and are the longest that a prompt can hold up other requests.
    limits = StepLimits(max_tokens=256, max_sequences=256, max_logits=256)

    @property
    def name(self) -> str:
        return self.isa.name

    @property
    def needs(self) -> Needs:
        return self.isa.needs

    @property
    def layout(self) -> Layout:
        return PanelLayout()

    def check_toolchain(self) -> None:
        """Do nothing, since LLVM and Zig are installed with Precast."""

    def scratch(self, op: ops.Op, max_tokens: int) -> list[TensorType]:
        return []

    def kernel(self, op: ops.Op, max_tokens: int) -> tvm.tirx.PrimFunc:
        def body(args: Arguments) -> None:
            match op:
                case ops.Linear():
                    linear(op, args, self.isa, max_tokens)
                case ops.HeadLinear():
                    head_linear(op, args, self.isa, max_tokens)
                case ops.Attend() if op.cache.latent:
                    attend_latent(op, args, self.isa)
                case ops.Attend():
                    attend(op, args, self.isa)
                case ops.AttendWhole():
                    whole_texts.attend_whole(op, args, self.isa)
                case ops.Pool():
                    whole_texts.pool(op, args, self.isa.lanes)
                case ops.Route():
                    moe.route(op, args)
                case ops.MoE():
                    moe.moe(op, args, self.isa, max_tokens)
                case ops.Convolve():
                    convolve(op, args, self.isa.lanes)
                case ops.Scan():
                    scan(op, args, self.isa, max_tokens)
                case ops.Embed() if op.table.format.is_rotated:
                    embed_rotated(op, args)
                case ops.Embed():
                    rowwise.embed(op, args)
                case ops.Map():
                    rowwise.map_rows(op, args, self.isa.lanes)
                case ops.Normalize():
                    rowwise.normalize(op, args, self.isa.lanes)
                case ops.Rotate():
                    rowwise.rotate(op, args)
                case ops.Sinusoid():
                    rowwise.sinusoid(op, args)
                case ops.GatherRows():
                    rowwise.gather_rows(op, args)
                case _:
                    raise TypeError(f"no CPU kernel for {type(op).__name__}")

        return build_kernel(op, self.layout, body)

    def entry_kernels(self, vocab_size: int) -> dict[str, tirx.PrimFunc]:
        return {SAMPLE_ENTRY: sample_kernel()}

    def legalize(self, module: tvm.IRModule) -> tvm.IRModule:
        return relax.transform.LegalizeOps()(module)

    @property
    def triple(self) -> str:
        return f"{self.needs.architecture}-unknown-linux-gnu"

    @property
    def llvm_target(self) -> tvm.target.Target:
        options: dict[str, Any] = {"kind": "llvm", "mtriple": self.triple, "mcpu": self.isa.llvm_cpu}
        if self.isa.llvm_features:
            options["mattr"] = list(self.isa.llvm_features)
        return tvm.target.Target(options)

    def build(self, module: tvm.IRModule, library: Path, dump: Dump | None = None) -> tuple[int, ...]:
        with pass_context():
            stamp = tirx.transform.prim_func_pass(stamped, opt_level=0, name="Stamp")
            pipeline = relax_pipeline(schedule=[stamp], dump=dump)
            executable = relax.build(module, self.llvm_target, relax_pipeline=pipeline)
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            compiled = [scratch / f"{name}.o" for name in ("pool", "calls", "probes", "adapters")]
            for path in compiled:
                cpu = self.isa.llvm_cpu if path.stem == "adapters" else "generic"  # only it does arithmetic in C
                path.write_bytes(toolchain.compile_c(Path(__file__).with_name(f"{path.stem}.c"), self.triple, cpu))
            executable.export_library(
                str(library), fcompile=lambda output, objects: self.link(module, output, [*objects, *compiled], scratch)
            )
        return ()

    def link(self, module: tvm.IRModule, library: str, objects: Sequence[str | Path], scratch: Path) -> None:
        """Link the object files that `module` was compiled to. `scratch` is a folder for any others."""
        toolchain.link(library, objects)


def pass_context() -> tvm.transform.PassContext:
    """Return the settings that kernels are lowered with. They check no arguments, since a plan's files are hashed."""
    config = {**PASS_CONFIG, "tirx.disable_assert": True}
    return tvm.transform.PassContext(config=config, disabled_pass=[*DISABLED_PASSES, *IDLE_ON_CPU])


def stamped(kernel: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    """Let a profile read the clock as each of `step`'s kernels starts and ends (`probes.c`)."""
    if "global_symbol" in kernel.attrs:
        return kernel
    stamp = tirx.Evaluate(tirx.call_extern("int32", "precast_stamp"))
    return kernel.with_body(tirx.SeqStmt([stamp, kernel.body, stamp]))
