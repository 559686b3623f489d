"""Build plans for an emulated CUDA GPU, and run Python against stand-ins for the vendors' libraries."""

import os
import pickle
import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import ziglang

from precast.compiler import compile_model
from precast.targets.cuda.target import CudaTarget, Nvidia
from precast.targets.registry import TARGETS
from precast.targets.rocm.target import Amd

HERE = Path(__file__).parent
LARGE = bool(os.environ.get("PRECAST_LARGE_TESTS"))
ZIG = Path(ziglang.__file__).parent
# The kernels as ROCm gets them, with no tensor cores and smaller blocks, but spelled in CUDA so that they can be run.
VENDORS = {"cuda": Nvidia(), "rocm-shaped": Nvidia(Amd().max_threads, Amd().tensor_cores)}


def _library(source, library, *flags, link=()):
    common = ["-O1", "-w", "-fPIC", "-march=x86-64-v3", "-fno-strict-aliasing", "-ffreestanding", "-nostdinc"]
    subprocess.run(
        [ZIG / "zig", "clang", *common, "-isystem", ZIG / "lib/include", *flags, "-c", source, "-o", f"{library}.o"],
        check=True,
    )
    subprocess.run(
        [ZIG / "zig", "ld.lld", "-shared", f"{library}.o", "-o", library, f"-soname={library.name}", *link], check=True
    )


def build_drivers(folder):
    folder.mkdir()
    (folder / "versions").write_text("libcudart.so.13 { global: *; };")
    (folder / "empty.c").write_text("")
    _library(HERE / "fake_gpu/driver.c", folder / "libcudart.so.13", link=[f"--version-script={folder / 'versions'}"])
    _library(folder / "empty.c", folder / "libcuda.so.1", link=[folder / "libcudart.so.13"])
    _library(HERE / "fake_gpu/driver.c", folder / "libamdhip64.so.7", "-DHIP")


@dataclass(frozen=True)
class EmulatedTarget(CudaTarget):
    """The real target, but for what compiles its CUDA source."""

    library: Path

    def machine_code(self, source):
        source = re.sub(
            r"__shared__ alignas\((\d+)\)", r"__shared__ __align__(\1)", source[source.index('extern "C" __global__') :]
        )
        for name, listed in dict(
            re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\((.*?)\)", source)
        ).items():
            types = [parameter.rpartition(" ")[0].replace("__restrict__", "") for parameter in listed.split(", ")]
            values = ", ".join(f"*({kind} *)(slots + {i})" for i, kind in enumerate(types))
            sizes = ", ".join(f"sizeof({kind})" for kind in types)
            source += f"\nstatic void call_{name}(uint64_t *slots) {{ {name}({values}); }}"
            source += f"\nemulator::Kernel emulated_{name} = {{emulator::launch<call_{name}>, {{{sizes}}}}};"
        self.library.with_suffix(".cc").write_text(source)
        flags = ["-std=c++17", "-fno-exceptions", "-fno-threadsafe-statics", "-include", HERE / "fake_gpu/kernel.h"]
        _library(self.library.with_suffix(".cc"), self.library, *flags, link=["--defsym=__gxx_personality_v0=0"])
        return bytes(self.library) + b"\0"


@contextmanager
def standing_in(library, vendor="cuda"):
    """Within the block, cuda-sm90 builds for the emulator, whose kernels go in `library`."""
    with mock.patch.dict(TARGETS, {"cuda-sm90": EmulatedTarget("cuda-sm90", "sm_90", VENDORS[vendor], library)}):
        yield


def compile_plan(model, folder, vendor="cuda", *, self_test=LARGE):
    """A self-test takes a second set of kernels to build, so most plans have one only in the large tests."""
    leaving_out = nullcontext() if self_test else mock.patch("precast.compiler.pipeline.write_self_test")
    with standing_in(folder.with_name(f"{folder.name}.so"), vendor), leaving_out:
        return compile_model(model, folder, targets=["cuda-sm90"])


def environment(drivers, gpu):
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "LD_LIBRARY_PATH": str(drivers), "FAKE_GPU": gpu, "PYTHONPATH": path}


def on_fake_gpu(drivers, gpu, function, *arguments):
    """Call a function of `gpu_runs.py` in a process that has that GPU."""
    script = (
        "import pickle as p, sys; call, values = p.load(sys.stdin.buffer); p.dump(call(*values), sys.stdout.buffer)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps((function, arguments)),
        capture_output=True,
        env=environment(drivers, gpu),
    )
    assert result.returncode == 0, (result.returncode, result.stderr.decode()[-3000:])
    return pickle.loads(result.stdout)
