"""Run single kernels on the emulated GPU."""

import pickle
import subprocess
import sys
from ctypes import c_void_p
from pathlib import Path

import numpy as np
import tvm_ffi

from precast.runtime.executor import native
from precast.runtime.executor.gpu.device import Device
from precast.runtime.plan.manifest import TensorType


class GpuKernels:
    """A process that has the stand-in GPU and a library of kernels. Device memory starts as NaN."""

    def __init__(self, library, environment, scratch):
        self._scratch = scratch
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process = subprocess.Popen([sys.executable, __file__, library], env=environment, **pipes)

    def call(self, name, inputs, *output_shapes, skipped=None):
        """Return the outputs. A writable input is updated in place, as a cache must be.

        `skipped` gives, by an input's number, how many rows with no memory behind them come before its own.
        """
        outputs = [np.full(shape, np.nan, np.float32) for shape in output_shapes]
        self._run(name, [*inputs, *outputs], self._scratch[name], skipped)
        return outputs[0] if len(outputs) == 1 else outputs

    def scratch_after(self, name, inputs, output_shape):
        scratch = [np.zeros(kind.shape, kind.dtype) for kind in self._scratch[name]]
        self._run(name, [*inputs, np.zeros(output_shape, np.float32), *scratch], [])
        return scratch

    def _run(self, name, arrays, scratch, skipped=None):
        pickle.dump((name, arrays, scratch, skipped or {}), self._process.stdin)
        self._process.stdin.flush()
        try:
            results = pickle.load(self._process.stdout)
        except EOFError:
            raise RuntimeError(f"{self._process.wait()}: {self._process.stderr.read().decode()[-2000:]}") from None
        for array, result in zip(arrays, results, strict=True):
            if array.flags.writeable:
                array[...] = result

    def close(self):
        self._process.communicate()


def _serve(path):
    native.load_runtime(cuda=True)
    library = native.load_library(Path(path).read_bytes(), path)
    device = Device("sm_90")
    while sys.stdin.buffer.peek(1):
        name, arrays, scratch, skipped = pickle.load(sys.stdin.buffer)
        arrays = [np.array(array, order="C") for array in arrays]
        kinds = [*(TensorType(array.shape, array.dtype.name) for array in arrays), *scratch]
        addresses = [device.allocate(kind.nbytes) for kind in kinds]
        for address, array in zip(addresses, arrays, strict=False):
            device.upload(address, array)
        device.wait()
        tensors = list(map(device.tensor, addresses, kinds))
        for number, rows in skipped.items():
            array = arrays[number]
            kind = TensorType((rows + len(array), *array.shape[1:]), array.dtype.name)
            tensors[number] = device.tensor(addresses[number] - rows * array[0].nbytes, kind)
        with tvm_ffi.use_raw_stream(device.handle, device.stream.value):
            library.module.get_function(name, True)(*tensors)
        for address, array in zip(addresses, arrays, strict=False):
            device.download(array, address)
        device.wait()
        for address in addresses:
            device.call("Free", c_void_p(address))
        pickle.dump(arrays, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
