"""Find out which GPU this machine has, through its driver alone. The first visible device is the one used."""

import ctypes
import importlib.util
import re
from pathlib import Path

from precast.runtime.system.libraries import open_first

INSTALL_CUDA = "Run `pip install '.[cuda]'` in Precast's folder"
CUDA_DRIVER_VERSION = 13000
COMPUTE_MAJOR, COMPUTE_MINOR = 75, 76  # CUdevice_attribute
HIP_NAMES = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so")


def cuda_package(name: str) -> Path | None:
    """Return the path of a file or folder that NVIDIA's packages install, or None if it is missing."""
    spec = importlib.util.find_spec("nvidia")
    paths = (Path(folder) / "cu13" / name for folder in (spec.submodule_search_locations or () if spec else ()))
    return next((path for path in paths if path.exists()), None)


def vendor_library(gpu: str) -> ctypes.CDLL | None:
    """Return the CUDA or HIP runtime for an architecture, or None if it is not installed."""
    if is_cuda(gpu):
        return open_first("libcudart.so.13", cuda_package("lib/libcudart.so.13"))
    return open_first(*HIP_NAMES)


def is_cuda(gpu: str) -> bool:
    """Return whether an architecture is NVIDIA's (`sm_90`) rather than AMD's (`gfx942`)."""
    return gpu.startswith("sm_")


def gpu_unmet(gpu: str) -> str | None:
    """Return why code for this architecture cannot run here, or None if it can."""
    return _cuda_unmet(gpu) if is_cuda(gpu) else _rocm_unmet(gpu)


def _cuda_unmet(gpu: str) -> str | None:
    needs = f"needs an NVIDIA {gpu} GPU"
    if (driver := open_first("libcuda.so.1")) is None:
        return f"{needs}, and there is no NVIDIA driver (libcuda.so.1)"
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return f"{needs}, and the driver finds no GPU"
    driver.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), COMPUTE_MINOR, device)
    built_major, built_minor = divmod(int(gpu.removeprefix("sm_")), 10)
    if major.value != built_major or minor.value < built_minor:
        return f"{needs}, and this one is sm_{major.value}{minor.value}"
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < CUDA_DRIVER_VERSION:
        return f"needs a driver for CUDA 13 (580 or later), and this one is for CUDA {version.value // 1000}"
    return None if vendor_library(gpu) else f"needs the cuda extra ({INSTALL_CUDA})"


def _rocm_unmet(gpu: str) -> str | None:
    needs = f"needs an AMD {gpu} GPU"
    if (hip := vendor_library(gpu)) is None:
        return f"{needs}, and ROCm 6 or later (libamdhip64.so) is not installed"
    # The structure's layout changes between releases, so the architecture is found by its spelling.
    properties = ctypes.create_string_buffer(1 << 14)
    if hip.hipGetDeviceProperties(properties, 0) or not (found := re.search(rb"gfx[0-9a-f]+", properties.raw)):
        return f"{needs}, and ROCm finds no GPU"
    return None if found[0].decode() == gpu else f"{needs}, and this one is {found[0].decode()}"
