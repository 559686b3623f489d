"""ROCm targets. TVM's LLVM writes the code object and Zig's linker links it, so no part of ROCm is needed to build."""

import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from precast.targets.codegen import toolchain
from precast.targets.gpu.fragments import MFMA_CDNA2, MFMA_CDNA3, WMMA_RDNA3
from precast.targets.gpu.target import GpuTarget
from precast.targets.gpu.tiles import Tiles
from precast.targets.interface import Dump
from precast.targets.rocm.vendor import Amd


class RocmTarget(GpuTarget):
    """The `Target` for one AMD architecture."""

    def check_toolchain(self) -> None:
        """Do nothing, since LLVM and Zig are installed with Precast."""

    def build(self, module: tvm.IRModule, library: Path, dump: Dump | None = None) -> tuple[int, ...]:
        with toolchain.hiding("Unable to detect ROCm version", "Cannot get maximum number of threads for AMD"):
            return super().build(module, library, dump)

    def target_options(self) -> dict[str, Any]:
        wavefront = self.vendor.fragments.lanes
        return {"kind": "rocm", "mcpu": self.gpu, "thread_warp_size": wavefront, "max_num_threads": 256}

    def compile(
        self, module: tvm.IRModule, target: tvm.target.Target, pipeline: tvm.transform.Pass, library: Path
    ) -> None:
        prelude = str(Path(__file__).with_name("prelude.ll"))
        tvm.register_global_func("tvm_callback_rocm_bitcode_path", lambda: [prelude], override=True)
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


# A lane of RDNA3 holds whole rows of both operands, which leaves it registers for only smaller tiles.
RDNA3_TILES = Tiles(depth=1, decode_tokens=(16, 32), prefill_token_waves=4, prefill_panels=1, attention_pages=1)
ROCM_TARGETS = [
    RocmTarget("rocm-gfx942", "gfx942", Amd(MFMA_CDNA3), tiles=Tiles(blocks=2 * 304, depth=2)),
    RocmTarget("rocm-gfx90a", "gfx90a", Amd(MFMA_CDNA2), tiles=Tiles(depth=2)),
    RocmTarget("rocm-gfx1100", "gfx1100", Amd(WMMA_RDNA3), tiles=RDNA3_TILES),
]
