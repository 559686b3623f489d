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
    """The `Vendor` for NVIDIA GPUs."""

    max_threads: int = 512
    tensor_cores: bool = True

    def barrier(self) -> None:
        T.evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def shuffle_xor(self, value: Expr, distance: int) -> Expr:
        return tirx.call_extern(
            str(value.ty.dtype), "__shfl_xor_sync", tirx.const(2**32 - 1, "uint32"), value, distance
        )


class CudaTarget(GpuTarget):
    """The `Target` for one CUDA architecture."""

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
        """Compile CUDA source to the image that the driver loads."""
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
            packed = _length_prefixed(replace_source(packed, source.encode(), self.machine_code(source)))
            path = f"{folder}/imports.o"
            tvm.get_global_func("codegen.codegen_blob")(
                packed, is_system_library, str(target.host), prefix
            ).write_to_file(path)
            return path

        executable.export_library(str(library), fpack_imports=pack_imports, fcompile=toolchain.link)


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name)
        os.environ.update({} if previous is None else {name: previous})


def _length_prefixed(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def replace_source(packed: bytes, source: bytes, cubin: bytes) -> bytes:
    """Put `cubin` in the place of `source` in TVM's serialized CUDA module.

    The module is a kind followed by (format, signatures, code), where all but the signatures are length-prefixed.
    """
    kind = format = _length_prefixed(b"cuda")
    end = packed.index(_length_prefixed(source)) + len(_length_prefixed(source))
    start = packed.rindex(kind, 0, packed.rindex(format, 0, end - len(source))) + len(kind)
    signatures = packed[start + 8 + len(format) : end - len(_length_prefixed(source))]
    if packed[start:end] != _length_prefixed(format + signatures + _length_prefixed(source)):
        raise RuntimeError("TVM has changed how it serializes a CUDA module")
    return (
        packed[:start]
        + _length_prefixed(_length_prefixed(b"cubin") + signatures + _length_prefixed(cubin))
        + packed[end:]
    )


CUDA_TARGETS = [CudaTarget(f"cuda-sm{number}", f"sm_{number}", Nvidia()) for number in (90, 89, 80)]
