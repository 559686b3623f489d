"""Memory, a stream and graphs on one GPU. CUDA's runtime and HIP differ here only in their prefix."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.errors import EngineError
from precast.runtime.plan.manifest import TensorType
from precast.runtime.system.gpus import is_cuda, vendor_library

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3  # cudaMemcpyKind
NON_BLOCKING = 1  # a stream's flag
CAPTURE_THREAD_LOCAL = 1  # cudaStreamCaptureMode
OUT_OF_MEMORY = 2  # cudaError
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


class Device:
    """One GPU, on which everything runs in order on one stream. Closing it frees all that it has made."""

    def __init__(self, gpu: str) -> None:
        self._library = vendor_library(gpu)
        self._prefix = "cuda" if is_cuda(gpu) else "hip"
        self.handle = tvm_ffi.device("cuda" if is_cuda(gpu) else "rocm", 0)
        self._undo: list[tuple[str, c_void_p]] = []
        self._tensors: dict[tuple[int, TensorType], tuple[Any, _DlpackTensor]] = {}
        self.call("SetDevice", 0)
        self.stream = self.create("StreamCreateWithFlags", NON_BLOCKING, undo="StreamDestroy")

    def call(self, name: str, *arguments: Any) -> None:
        """Call `cuda<name>` or `hip<name>`, and raise if it fails."""
        if status := getattr(self._library, self._prefix + name)(*arguments):
            describe = getattr(self._library, f"{self._prefix}GetErrorString")
            describe.restype = ctypes.c_char_p
            remedy = "Free the GPU, or lower --kv-cache-tokens" if status == OUT_OF_MEMORY else "Check the GPU's driver"
            raise EngineError(f"{self._prefix}{name} failed: {describe(status).decode()}. {remedy}.")

    def create(self, name: str, *arguments: Any, undo: str) -> c_void_p:
        """Return the handle that a function writes to its first argument. `close` passes it to `undo`."""
        self.call(name, byref(handle := c_void_p()), *arguments)
        self._undo.append((undo, handle))
        return handle

    def free_memory(self) -> int:
        """Return the bytes of device memory that are free."""
        self.call("MemGetInfo", byref(free := c_size_t()), byref(c_size_t()))
        return free.value

    def allocate(self, size: int) -> int:
        """Return the address of `size` bytes of uninitialized device memory."""
        return self.create("Malloc", c_size_t(size), undo="Free").value or 0

    def empty(self, kind: TensorType) -> Any:
        """Return a TVM tensor over new, uninitialized device memory."""
        return self.tensor(self.allocate(kind.nbytes), kind)

    def tensor(self, address: int, kind: TensorType) -> Any:
        """Return a TVM tensor over device memory."""
        if (address, kind) not in self._tensors:
            dtype = np.dtype(kind.dtype)
            shape = (ctypes.c_int64 * len(kind.shape))(*kind.shape)
            place = (self.handle.dlpack_device_type(), 0)
            described = _DlpackTensor(address, place, len(shape), "iuf".index(dtype.kind), 8 * dtype.itemsize, 1, shape)
            tensor = tvm_ffi.from_dlpack(_new_capsule(byref(described), CAPSULE_NAME, None))
            self._tensors[address, kind] = tensor, described  # the tensor points into its description
        return self._tensors[address, kind][0]

    def copy(self, destination: int, source: int, size: int, direction: int) -> None:
        """Queue a copy of `size` bytes between two addresses."""
        self.call("MemcpyAsync", c_void_p(destination), c_void_p(source), c_size_t(size), direction, self.stream)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Queue a copy of a contiguous array, which must stay as it is until `wait`."""
        self.copy(address, array.ctypes.data, array.nbytes, TO_DEVICE)

    def download(self, array: NDArray[Any], address: int) -> None:
        """Queue a copy into a contiguous array."""
        self.copy(array.ctypes.data, address, array.nbytes, TO_HOST)

    def wait(self) -> None:
        """Block until all that is queued has run."""
        self.call("StreamSynchronize", self.stream)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record what `work` queues, without running it, and return a function that queues it all at once."""
        self.call("StreamBeginCapture", self.stream, CAPTURE_THREAD_LOCAL)
        try:
            work()
        finally:
            self.call("StreamEndCapture", self.stream, byref(graph := c_void_p()))
        runnable = self.create("GraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0), undo="GraphExecDestroy")
        self.call("GraphDestroy", graph)
        return lambda: self.call("GraphLaunch", runnable, self.stream)

    def close(self) -> None:
        """Free everything, ignoring errors: after a fault, every call repeats it."""
        while self._undo:
            name, handle = self._undo.pop()
            getattr(self._library, self._prefix + name)(handle)
