"""ROCm targets. TVM's LLVM writes the code object and Zig's linker links it, so no part of ROCm is needed to build."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx.script import builder as T

from precast.targets.codegen import toolchain
from precast.targets.codegen.tir import Expr, bitcast
from precast.targets.gpu.target import GpuTarget
from precast.targets.interface import Dump

WAVEFRONTS = {"gfx942": 64, "gfx90a": 64, "gfx1100": 32}


@dataclass(frozen=True)
class Amd:
    """The `Vendor` for AMD GPUs."""

    max_threads: int = 256  # TVM declares this limit in every kernel
    tensor_cores: bool = False

    def barrier(self) -> None:
        T.evaluate(tirx.call_extern("int32", "precast_barrier"))

    def shuffle_xor(self, value: Expr, distance: int) -> Expr:
        """Shuffle by the lane's index in its wavefront, since a warp may be the upper half of one."""
        within = tirx.const(0, "int32")
        for half in ("lo", "hi"):
            within = tirx.call_llvm_pure_intrin("int32", f"llvm.amdgcn.mbcnt.{half}", -1, within)
        moved = tirx.call_llvm_intrin(
            "int32", "llvm.amdgcn.ds.bpermute", (within ^ distance) * 4, bitcast("int32", value)
        )
        return bitcast(str(value.ty.dtype), moved)


class RocmTarget(GpuTarget):
    """The `Target` for one AMD architecture."""

    def check_toolchain(self) -> None:
        """Do nothing, since LLVM and Zig are installed with Precast."""

    def build(self, module: tvm.IRModule, library: Path, dump: Dump | None = None) -> tuple[int, ...]:
        with toolchain.hiding("Unable to detect ROCm version", "Cannot get maximum number of threads for AMD"):
            return super().build(module, library, dump)

    def target_options(self) -> dict[str, Any]:
        return {"kind": "rocm", "mcpu": self.gpu, "thread_warp_size": WAVEFRONTS[self.gpu], "max_num_threads": 256}

    def compile(
        self, module: tvm.IRModule, target: tvm.target.Target, pipeline: tvm.transform.Pass, library: Path
    ) -> None:
        barrier = str(Path(__file__).with_name("barrier.ll"))
        tvm.register_global_func("tvm_callback_rocm_bitcode_path", lambda: [barrier], override=True)
        tvm.register_global_func("tvm_callback_rocm_link", _link_code_object, override=True)
        executable = relax.build(module, target, relax_pipeline=pipeline)
        executable.export_library(str(library), fcompile=toolchain.link)


def _link_code_object(content: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        relocatable = Path(folder) / "kernels.o"
        linked = Path(folder) / "kernels.hsaco"
        relocatable.write_bytes(content)
        toolchain.link_code_object(linked, relocatable)
        return linked.read_bytes()


ROCM_TARGETS = [RocmTarget(f"rocm-{gpu}", gpu, Amd()) for gpu in WAVEFRONTS]
