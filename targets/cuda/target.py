"""CUDA targets. TVM writes CUDA source, NVRTC compiles it, and only the machine code goes into the plan."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from precast.targets.codegen import toolchain
from precast.targets.cuda import nvrtc
from precast.targets.cuda.vendor import STATIC_SHARED_BYTES, Nvidia
from precast.targets.gpu.target import GpuTarget
from precast.targets.gpu.tiles import Tiles


class CudaTarget(GpuTarget):
    """The `Target` for one CUDA architecture."""

    backend_unrolls = True

    def check_toolchain(self) -> None:
        nvrtc.headers()

    def target_options(self) -> dict[str, Any]:
        return {
            "kind": "cuda",
            "arch": self.gpu,
            "max_shared_memory_per_block": STATIC_SHARED_BYTES,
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


MULTIPROCESSORS = {120: 188, 100: 148, 90: 132, 89: 142, 80: 132}  # as many as each one's largest card has, or more
WITH_FLOAT8 = (120, 89)  # the others have no `mma.sync` for it, or turn that into float16
CUDA_TARGETS = [
    CudaTarget(f"cuda-sm{number}", f"sm_{number}", Nvidia(number in WITH_FLOAT8), tiles=Tiles(2 * count))
    for number, count in MULTIPROCESSORS.items()
]
