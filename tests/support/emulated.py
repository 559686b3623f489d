"""Build plans for an emulated CUDA GPU, and run Python against stand-ins for the vendors' libraries."""

import os
import pickle
import re
import subprocess
import sys
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import ziglang
from gpu_kernels import GpuKernels
from large import LARGE
from single_kernels import MAX_TOKENS, build_library
from tvm import tirx
from tvm.tirx.script import builder as T

from precast.compiler import compile_model
from precast.targets.codegen.tir import load
from precast.targets.cuda.target import CudaTarget
from precast.targets.cuda.vendor import Nvidia
from precast.targets.registry import TARGETS
from precast.targets.rocm.vendor import Amd

HERE = Path(__file__).parent
ZIG = Path(ziglang.__file__).parent
ONE_TILE = {"decode_tokens": (), "prefill_tokens": 32}
STANDS_FOR = {"cuda": "cuda-sm90", "rocm-shaped": "rocm-gfx942"}


@dataclass(frozen=True)
class AmdShaped(Nvidia):
    """An AMD GPU's sizes and matrix instructions, spelled in CUDA so that its kernels can be run."""

    multiply = Amd.multiply

    def matrix_instruction(self, element, sums, first, a_words, b_words):
        name = f"{'wmma' if self.fragments.is_mirrored else 'mfma'}_{element.value}_{len(a_words)}"
        T.evaluate(tirx.call_extern("int32", name, tirx.address_of(load(sums, first)), *a_words, *b_words))


def build_shared(source, library, *flags, link=()):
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
    build_shared(
        HERE / "fake_gpu/driver.c", folder / "libcudart.so.13", link=[f"--version-script={folder / 'versions'}"]
    )
    build_shared(folder / "empty.c", folder / "libcuda.so.1", link=[folder / "libcudart.so.13"])
    build_shared(HERE / "fake_gpu/driver.c", folder / "libamdhip64.so.7", "-DHIP")


@dataclass(frozen=True)
class EmulatedTarget(CudaTarget):
    """The real target, but for what compiles its CUDA source."""

    library: Path

    def machine_code(self, source):
        source = re.sub(
            r"__shared__ alignas\((\d+)\)", r"__shared__ __align__(\1)", source[source.index('extern "C" __global__') :]
        )
        source = re.sub(r"extern __shared__ .*? int (\w+)\[\];", r"int *\1 = (int *)emulator::dynamic_shared;", source)
        source = re.sub("#pragma unroll.*", "", source)  # it only slows the build down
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
        build_shared(self.library.with_suffix(".cc"), self.library, *flags, link=["--defsym=__gxx_personality_v0=0"])
        return bytes(self.library) + b"\0"


def target_like(name, library, **tiles):
    """Return a cuda-sm90 for the emulator that has another target's vendor and tiles. Its kernels go in `library`."""
    real = TARGETS[STANDS_FOR.get(name, name)]
    vendor = AmdShaped(**vars(real.vendor)) if isinstance(real.vendor, Amd) else real.vendor
    return EmulatedTarget("cuda-sm90", "sm_90", vendor, library, tiles=replace(real.tiles, **tiles))


@contextmanager
def standing_in(library, vendor="cuda", **tiles):
    """Within the block, cuda-sm90 builds for the emulator, whose kernels go in `library`."""
    with mock.patch.dict(TARGETS, {"cuda-sm90": target_like(vendor, library, **tiles)}):
        yield


def compile_plan(model, folder, vendor="cuda", *, self_test=LARGE, every_tile=LARGE, **options):
    """A self-test and each further tile are more kernels to build, so most plans have them only in the large tests."""
    leaving_out = nullcontext() if self_test else mock.patch("precast.compiler.pipeline.write_self_test")
    with standing_in(folder.with_name(f"{folder.name}.so"), vendor, **({} if every_tile else ONE_TILE)), leaving_out:
        return compile_model(model, folder, targets=["cuda-sm90"], **options)


def environment(drivers, gpu):
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "LD_LIBRARY_PATH": str(drivers), "FAKE_GPU": gpu, "PYTHONPATH": path}


def single_kernels(drivers, folder, like, named_ops, **tiles):
    target = target_like(like, folder / "kernels.so", **tiles)
    library = build_library(target, named_ops, folder / "host.so")
    scratch = {name: target.scratch(op, MAX_TOKENS) for name, op in named_ops.items()}
    return closing(GpuKernels(library, environment(drivers, "sm_90"), scratch))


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
