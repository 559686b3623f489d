"""Launch a plan's kernels through HIP, which TVM's wheel has no runtime for.

A plan's host code asks its imported modules for each kernel by name, and then TVM's global registry. So the loader
below gives TVM an empty module, and the kernels are registered as Python functions. Their cost is paid only when a
step is captured or is too irregular to be.
"""

import ctypes
import io
import struct
import threading
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm_ffi

from precast.runtime.executor.gpu.device import Device

AXES = tuple(f"{level}Idx.{axis}" for level in ("block", "thread") for axis in "xyz")
ARGUMENT_CODES = {(3, 64): "P", (0, 64): "q", (0, 32): "i"}  # from DLPack's type code and bits to `struct`'s
BUFFER_POINTER, BUFFER_SIZE, END = 1, 2, 3  # HIP_LAUNCH_PARAM_*
ROCM = tvm_ffi.device("rocm", 0).dlpack_device_type()


@dataclass(frozen=True)
class Signature:
    """A kernel is called with its arguments and then the extent of each of these axes."""

    arguments: struct.Struct
    count: int
    axes: tuple[str, ...]


@dataclass(frozen=True)
class CodeObject:
    """A plan's device code and its kernels' signatures, which TVM serializes as a module of kind `hip`."""

    image: bytes
    kernels: dict[str, Signature]

    @classmethod
    def parse(cls, content: bytes) -> "CodeObject":
        """Read TVM's serialization, in which each list and string follows its 64-bit length."""
        stream = io.BytesIO(content)

        def count() -> int:
            return int.from_bytes(stream.read(8), "little")

        def text() -> str:
            return stream.read(count()).decode()

        text()  # the format, "hsaco"
        kernels = {}
        for _ in range(count()):
            name = text()
            text()  # the name again
            codes = "".join(ARGUMENT_CODES[struct.unpack("BBxx", stream.read(4))] for _ in range(count()))
            kernels[name] = Signature(struct.Struct(codes), len(codes), tuple(text() for _ in range(count())))
            stream.read(4 * count())  # tags that only CUDA uses
        return cls(stream.read(count()), kernels)


class _Current(threading.local):
    """TVM's registry is global and host code keeps what it finds there, so kernels go through the calling thread."""

    launcher: "HipLauncher"
    loaded: CodeObject


_current = _Current()


def capture_code_object(load: Callable[[], Any]) -> tuple[Any, CodeObject]:
    """Run `load`, which has TVM load a ROCm library, and return its result and the library's code object."""

    def load_module(content: bytes) -> Any:
        _current.loaded = CodeObject.parse(content)
        for name in _current.loaded.kernels:
            tvm_ffi.register_global_func(name, partial(_launch, name), override=True)
        return tvm_ffi.system_lib("precast_hip_")

    tvm_ffi.register_global_func("ffi.Module.load_from_bytes.hip", load_module, override=True)
    set_device = tvm_ffi.get_global_func("__tvm_set_device")
    tvm_ffi.register_global_func(
        "__tvm_set_device", lambda kind, number: kind == ROCM or set_device(kind, number), override=True
    )
    return load(), _current.loaded


def _launch(name: str, *values: Any) -> None:
    _current.launcher.launch(name, values)


class HipLauncher:
    """Loads a code object on a device, and launches its kernels there."""

    def __init__(self, device: Device, code: CodeObject) -> None:
        self._device = device
        self._code = code
        module = device.create("ModuleLoadData", code.image, undo="ModuleUnload")
        self._functions = {name: c_void_p() for name in code.kernels}
        for name, function in self._functions.items():
            device.call("ModuleGetFunction", byref(function), module, name.encode())

    def attach(self) -> None:
        """Send the kernels that the calling thread calls next to this device."""
        _current.launcher = self

    def launch(self, name: str, values: tuple[Any, ...]) -> None:
        """Queue one kernel. `values` are its arguments and then its launch extents."""
        signature = self._code.kernels[name]
        arguments = (value.value if isinstance(value, c_void_p) else value for value in values[: signature.count])
        packed = signature.arguments.pack(*arguments)
        buffer = ctypes.create_string_buffer(packed, len(packed))
        size = c_size_t(len(packed))
        extra = (c_void_p * 5)(BUFFER_POINTER, ctypes.addressof(buffer), BUFFER_SIZE, ctypes.addressof(size), END)
        extents = dict(zip(signature.axes, values[signature.count :], strict=True))
        shape = (extents.get(axis, 1) for axis in AXES)
        self._device.call("ModuleLaunchKernel", self._functions[name], *shape, 0, self._device.stream, None, extra)
