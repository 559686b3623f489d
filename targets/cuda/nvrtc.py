"""Compile CUDA source to machine code with NVRTC from PyPI, which needs neither a toolkit nor a driver."""

import importlib.util
from pathlib import Path

from precast.runtime.errors import OptionError
from precast.runtime.system.gpus import INSTALL_CUDA, cuda_package

PRELUDE = Path(__file__).with_name("prelude.cuh")


def headers() -> list[Path]:
    """Return the folders to include from, or raise if any part of the `cuda` extra is missing."""
    parts = [
        cuda_package(name) for name in ("include/cuda_fp16.h", "include/cccl", "include/crt", "lib/libnvrtc.so.13")
    ]
    if not (parts[0] and all(parts) and importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise OptionError(f"Building for CUDA needs the cuda extra. {INSTALL_CUDA}.", field="target")
    return [parts[0].parent, parts[0].parent / "cccl"]


def compile_cubin(source: str, architecture: str) -> bytes:
    """Compile CUDA source for one architecture. Fast maths stays off, since weights may pass through subnormals."""
    options = [f"--gpu-architecture={architecture}", "--std=c++17", "-default-device", *(f"-I{x}" for x in headers())]
    from cuda.bindings import nvrtc

    text = PRELUDE.read_text() + source.replace("#include <cuda.h>", "")
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, None, None)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed: {log.decode(errors='replace')[:2000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
