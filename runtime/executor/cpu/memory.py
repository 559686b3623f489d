"""The host's memory, behind the interface that a GPU's has."""

import ctypes
from typing import Any

from numpy.typing import NDArray

from precast.runtime.executor.native import CPU, TensorViews
from precast.runtime.system.memory import reserve


class HostMemory(TensorViews):
    """The `Memory` of a CPU. What it allocates is zeros, takes up room only once written, and lasts as long as it."""

    def __init__(self) -> None:
        super().__init__(CPU)
        self._blocks: list[NDArray[Any]] = []

    def allocate(self, size: int) -> int:
        self._blocks.append(reserve((size,), "uint8"))
        return self._blocks[-1].ctypes.data

    def hold(self, array: NDArray[Any]) -> int:
        return array.ctypes.data

    def upload(self, address: int, array: NDArray[Any]) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array: NDArray[Any], address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def wait(self) -> None:
        """Do nothing, since a CPU queues nothing."""
