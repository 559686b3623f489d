"""CUDA targets. TVM writes CUDA source, NVRTC compiles it, and only the machine code goes into the plan."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx.script import builder as T

from precast.targets.codegen import toolchain
from precast.targets.codegen.tir import Expr
from precast.targets.cuda import nvrtc
from precast.targets.gpu.target import GpuTarget

SHARED_BYTES = 48 << 10  # what a block may have on every CUDA GPU without asking


@dataclass(frozen=True)
class Nvidia:
    """See `Vendor`."""

    max_threads: int = 512
    tensor_cores: bool = True

    def barrier(self) -> None:
        T.evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def exchange(self, value: Expr, distance: int) -> Expr:
        return tirx.call_extern(
            str(value.ty.dtype), "__shfl_xor_sync", tirx.const(2**32 - 1, "uint32"), value, distance
        )


class CudaTarget(GpuTarget):
    """See `Target`."""

    def check_toolchain(self) -> None:
        nvrtc.headers()

    def target_options(self) -> dict[str, Any]:
        return {
            "kind": "cuda",
            "arch": self.gpu,
            "max_shared_memory_per_block": SHARED_BYTES,
            "max_threads_per_block": 1024,
        }

    def machine_code(self, source: str) -> bytes:
        """What the driver is given."""
        return nvrtc.compile_cubin(source, self.gpu)

    def compile(
        self, module: tvm.IRModule, target: tvm.target.Target, pipeline: tvm.transform.Pass, library: Path
    ) -> None:
        # So that the build is the same with and without a driver on this machine.
        with _environment("TVM_COMPILE_FORCE_FALLBACK", "1"):
            executable = relax.build(module, target, relax_pipeline=pipeline)

        def pack_imports(root: Any, is_system_library: bool, prefix: str, folder: str) -> str:
            packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(root).numpy().tobytes()[8:]
            (kernels,) = root._collect_from_import_tree(lambda imported: imported.kind == "cuda")
            source = kernels.inspect_source("cuda")
            packed = _counted(replace_source(packed, source.encode(), self.machine_code(source)))
            path = f"{folder}/imports.o"
            tvm.get_global_func("codegen.codegen_blob")(
                packed, is_system_library, str(target.host), prefix
            ).write_to_file(path)
            return path

        executable.export_library(str(library), fpack_imports=pack_imports, fcompile=toolchain.link)


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    previous, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name)
        os.environ.update({} if previous is None else {name: previous})


def _counted(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def replace_source(packed: bytes, source: bytes, cubin: bytes) -> bytes:
    """Swap the code in TVM's serialized CUDA module, which is `kind, counted(format, signatures, code)`."""
    kind = format = _counted(b"cuda")
    end = packed.index(_counted(source)) + len(_counted(source))
    start = packed.rindex(kind, 0, packed.rindex(format, 0, end - len(source))) + len(kind)
    signatures = packed[start + 8 + len(format) : end - len(_counted(source))]
    if packed[start:end] != _counted(format + signatures + _counted(source)):
        raise RuntimeError("TVM has changed how it serializes a CUDA module")
    return packed[:start] + _counted(_counted(b"cubin") + signatures + _counted(cubin)) + packed[end:]


CUDA_TARGETS = [CudaTarget(f"cuda-sm{number}", f"sm_{number}", Nvidia()) for number in (90, 89, 80)]
