"""Memory, a stream and graphs on one GPU. CUDA's runtime and HIP differ here only in their spelling."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from itertools import accumulate
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from precast.runtime.errors import EngineError
from precast.runtime.executor.calls import BUFFER_ALIGNMENT, Placed
from precast.runtime.executor.native import TensorViews
from precast.runtime.plan.manifest import StoredTensor, TensorType
from precast.runtime.system.gpus import is_cuda, vendor_library

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3  # cudaMemcpyKind
NON_BLOCKING = 1  # a stream's flag
CAPTURE_THREAD_LOCAL = 1  # cudaStreamCaptureMode
OUT_OF_MEMORY = 2  # cudaError
NO_TIMING = 2  # an event's flag
HIP_SPELLINGS = {"HostAlloc": "HostMalloc", "FreeHost": "HostFree"}


class Device(TensorViews):
    """The `Memory` of one GPU, where all runs in order on one stream. Closing it frees all that it has made."""

    def __init__(self, gpu: str) -> None:
        self._library = vendor_library(gpu)
        self._prefix = "cuda" if is_cuda(gpu) else "hip"
        self.handle = tvm_ffi.device("cuda" if is_cuda(gpu) else "rocm", 0)
        self._undo: list[tuple[str, c_void_p]] = []
        super().__init__(self.handle.dlpack_device_type())
        self.call("SetDevice", 0)
        self.stream = self.create("StreamCreateWithFlags", NON_BLOCKING, undo="StreamDestroy")

    def call(self, name: str, *arguments: Any) -> None:
        """Call `cuda<name>` or `hip<name>`, and raise if it fails."""
        if status := self._function(name)(*arguments):
            describe = getattr(self._library, f"{self._prefix}GetErrorString")
            describe.restype = ctypes.c_char_p
            is_full = status == OUT_OF_MEMORY
            remedy = "Free the GPU, or lower --kv-cache-tokens or --gpu-layers" if is_full else "Check the GPU's driver"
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
        return self.create("Malloc", c_size_t(max(size, 1)), undo="Free").value or 0

    def empty(self, kind: TensorType) -> Any:
        """Return a TVM tensor over new, uninitialized device memory."""
        return self.tensor(self.allocate(kind.nbytes), kind)

    def pinned(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        """Return host memory that the device copies to and from without the host's help. It is gone after `close`."""
        size = TensorType(shape, dtype).nbytes
        address = self.create("HostAlloc", c_size_t(size), 0, undo="FreeHost").value or 0
        return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))

    def hold(self, array: NDArray[Any]) -> int:
        """Return the address of a new copy of a contiguous array."""
        address = self.allocate(array.nbytes)
        self.upload(address, array)
        self.wait()
        return address

    def upload_tensors(self, stored: NDArray[np.uint8], tensors: Sequence[StoredTensor]) -> list[Placed]:
        """Copy some tensors of a weights file into one allocation, since the driver would round up each of many."""
        sizes = [x.nbytes + -x.nbytes % BUFFER_ALIGNMENT for x in tensors]
        addresses = accumulate(sizes, initial=self.allocate(sum(sizes)))
        placed = [Placed(address, x.shape, x.dtype) for x, address in zip(tensors, addresses, strict=False)]
        for x, own in zip(tensors, placed, strict=True):
            self.upload(own.address, stored[x.offset : x.offset + x.nbytes])
        self.wait()
        return placed

    def copy(self, destination: int, source: int, size: int, direction: int) -> None:
        """Queue a copy of `size` bytes between two addresses."""
        self.call("MemcpyAsync", c_void_p(destination), c_void_p(source), c_size_t(size), direction, self.stream)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Queue a copy of a contiguous array, which must stay as it is until `wait`."""
        self.copy(address, array.ctypes.data, array.nbytes, TO_DEVICE)

    def download(self, array: NDArray[Any], address: int) -> None:
        """Queue a copy into a contiguous array."""
        self.copy(array.ctypes.data, address, array.nbytes, TO_HOST)

    def zero(self, address: int, size: int) -> None:
        """Queue the clearing of `size` bytes."""
        self.call("MemsetAsync", c_void_p(address), 0, c_size_t(size), self.stream)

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

    def event(self, *, timed: bool = False) -> c_void_p:
        """Return an event, which marks a place in the stream once it is recorded."""
        return self.create("EventCreateWithFlags", 0 if timed else NO_TIMING, undo="EventDestroy")

    def record(self, event: c_void_p) -> None:
        """Have an event happen when all that is now queued has run."""
        self.call("EventRecord", event, self.stream)

    def seconds_between(self, start: c_void_p, end: c_void_p) -> float:
        """Return the device's time from one timed event to another, both of which have happened."""
        self.call("EventElapsedTime", byref(milliseconds := ctypes.c_float()), start, end)
        return milliseconds.value / 1000

    @contextmanager
    def freeing(self) -> Iterator[None]:
        """Free what is made within the block, at its end."""
        kept = len(self._undo)
        try:
            yield
        finally:
            self._free(kept)

    def close(self) -> None:
        """Free everything."""
        self._free(0)

    def _free(self, kept: int) -> None:
        """Undo all but the first things made, ignoring errors: after a fault, every call repeats it."""
        if len(self._undo) > kept:
            self._function("StreamSynchronize")(self.stream)
        while len(self._undo) > kept:
            name, handle = self._undo.pop()
            self._function(name)(handle)

    def _function(self, name: str) -> Any:
        return getattr(self._library, self._prefix + (HIP_SPELLINGS.get(name, name) if self._prefix == "hip" else name))


class Staging:
    """Pinned memory through which one step's uploads go, so that none of them makes the host wait."""

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        memory = device.pinned((size,), "uint8")
        self._address = memory.ctypes.data
        self._bytes = memory.data
        self._used = 0

    def clear(self) -> None:
        """Start again. The copies so far must have run."""
        self._used = 0

    def upload(self, address: int, content: bytes | memoryview) -> None:
        """Queue a copy of some bytes, which may be changed at once."""
        if self._used + len(content) > len(self._bytes):
            self._device.wait()
            self.clear()
        self._bytes[self._used : self._used + len(content)] = content
        self._device.copy(address, self._address + self._used, len(content), TO_DEVICE)
        self._used += len(content)
