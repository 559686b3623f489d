"""Run an Arm library's kernels under qemu-user, through the small program in arm_host.c."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import tvm_ffi
from single_kernels import Kernels

SYSROOT = Path("/usr/aarch64-linux-gnu")
AVAILABLE = shutil.which("qemu-aarch64") is not None and (SYSROOT / "lib/libc.so.6").exists()


def build_host(path):
    headers = [f"-I{tvm_ffi.libinfo.find_include_path()}", f"-I{tvm_ffi.libinfo.find_dlpack_include_path()}"]
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu.2.34", "-O1", "-rdynamic"]
    subprocess.run([*compiler, *headers, Path(__file__).with_name("arm_host.c"), "-o", path], check=True)


class ArmKernels(Kernels):
    def __init__(self, library, host):
        command = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", SYSROOT, host, library]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def _run(self, name, arrays):
        pipe = self._process.stdin
        pipe.write(f"__tvm_ffi_{name} {len(arrays)}\n".encode())
        for array in arrays:
            header = ["iuf".index(array.dtype.kind), 8 * array.itemsize, array.ndim, *array.shape]
            pipe.write(np.array(header, np.int64).tobytes() + array.tobytes())
        pipe.flush()
        for array in arrays:
            result = np.frombuffer(self._process.stdout.read(array.nbytes), array.dtype).reshape(array.shape)
            if array.flags.writeable:
                array[...] = result

    def close(self):
        self._process.communicate()
