"""Load a library of kernels with TVM's small runtime alone, and hand it memory."""

import ctypes
import importlib.util
import threading
from collections.abc import Callable
from ctypes import byref, c_void_p
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.errors import PlanError
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import TargetInfo, TensorType
from precast.runtime.system import libraries

TVM_ABI = "0.27"
"""Libraries built by one TVM release series load only under that series."""

BUNDLED_LIBRARIES = "lib"  # where `precast package` puts them, in the runtime's folder
CPU = 1  # TVM's number for the device type
POOLED_ALLOCATOR = 2  # TVM's number for the allocator

Loader = Callable[[Callable[[], Any]], tuple[Any, Any]]
"""Runs a function that loads a module, and returns that module and its device code."""


@dataclass(frozen=True)
class Library:
    """A loaded library, as TVM and as C see it."""

    module: Any
    symbols: ctypes.CDLL
    device_code: Any = None  # for a device that TVM does not launch on itself

    def start_vm(self) -> Any:
        """Return a new virtual machine whose entries are the library's. Its own memory is always the host's."""
        vm = self.module["vm_load_executable"]()
        vm["vm_initialization"](CPU, 0, POOLED_ALLOCATOR)
        return vm


# The dynamic loader is global and never forgets a library, so each distinct one is loaded once.
_libraries: dict[str, Library] = {}
_loading = threading.Lock()


def load_runtime(*, cuda: bool = False) -> None:
    """Load TVM's runtime library, which the kernels' libraries link against, and with `cuda` its CUDA launcher."""
    libraries.open_file(runtime_folder() / "libtvm_runtime.so", export_symbols=True)
    if cuda:
        libraries.open_file(runtime_folder() / "libtvm_runtime_cuda.so")


def require_abi(plan: Plan) -> None:
    """Raise unless the plan's libraries load under this TVM."""
    if plan.manifest.tvm_abi != TVM_ABI:
        raise PlanError(
            f"{plan.path} was built for TVM {plan.manifest.tvm_abi}, and this Precast runs on {TVM_ABI}. "
            f"Lower it again: `precast compile {plan.path}`."
        )


def load_target(plan: Plan, target: TargetInfo, loader: Loader | None = None) -> Library:
    """Check one of a plan's libraries, and load it."""
    require_abi(plan)
    return load_library(plan.read(target.library), plan.manifest.files[target.library].xxh3, loader)


def load_library(content: bytes, digest: str, loader: Loader | None = None) -> Library:
    """Load the library whose content has this digest."""
    with _loading:
        if digest not in _libraries:
            load_runtime()
            try:
                symbols, path = libraries.open_content(content)
            except OSError as error:
                raise PlanError(
                    f"Cannot load the plan's kernels: {error}. Compile it again on this machine."
                ) from error
            load = partial(tvm_ffi.get_global_func("ffi.Module.load_from_file.so"), path, "so")
            module, device_code = loader(load) if loader else (load(), None)
            _libraries[digest] = Library(module, symbols, device_code)
        return _libraries[digest]


def runtime_folder() -> Path:
    """Return the folder of TVM's runtime libraries, without importing its compiler."""
    if (bundled := Path(__file__).parents[1] / BUNDLED_LIBRARIES).is_dir():
        return bundled
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        raise PlanError("TVM's runtime library is missing. Install Precast again with its dependencies.")
    return Path(spec.origin).parent / "lib"


def share(array: NDArray[Any]) -> Any:
    """Return a TVM tensor over the same memory, which must be 64-byte aligned and may be read-only."""
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


CAPSULE_NAME = b"dltensor"

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _DlpackTensor(ctypes.Structure):
    """DLManagedTensor, with no deleter."""

    _fields_ = (
        ("data", c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("unused", c_void_p * 4),  # strides, byte offset, context and deleter
    )


class TensorViews:
    """Makes TVM tensors over addresses in one kind of device, and keeps them."""

    def __init__(self, device_type: int) -> None:
        self._place = (device_type, 0)
        self._tensors: dict[tuple[int, TensorType], tuple[Any, _DlpackTensor]] = {}

    def tensor(self, address: int, kind: TensorType) -> Any:
        """Return a TVM tensor over the memory at an address."""
        if (found := self._tensors.get((address, kind))) is None:
            dtype = np.dtype(kind.dtype)
            shape = (ctypes.c_int64 * len(kind.shape))(*kind.shape)
            code = "iuf".index(dtype.kind)
            described = _DlpackTensor(address, self._place, len(shape), code, 8 * dtype.itemsize, 1, shape)
            tensor = tvm_ffi.from_dlpack(_new_capsule(byref(described), CAPSULE_NAME, None))
            found = self._tensors[address, kind] = tensor, described  # the tensor points into its description
        return found[0]
