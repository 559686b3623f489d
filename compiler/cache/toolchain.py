"""Identify this compiler. A cached result or a plan made by any other is not reused."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

import xxhash

PACKAGES = (
    "precast",
    "apache-tvm",
    "apache-tvm-ffi",
    "ziglang",
    "numpy",
    "ml-dtypes",
    "onnx",
    "onnx-ir",
    "onnxruntime",
    "gguf",
)
CUDA_PACKAGES = ("nvidia-cuda-nvrtc", "nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-cuda-runtime")
SOURCE_PACKAGES = ("precast.compiler", "precast.quantize", "precast.runtime", "precast.targets")
"""All that the compiler may import, each hashed whole: kernels take sizes from the runtime, and calibration runs it."""


def toolchain(targets: Sequence[str] = ()) -> dict[str, str]:
    """Return package versions, and a hash of the compiler's source, which changes more often than its version."""
    cuda = any(name.startswith("cuda") for name in targets)
    return {**_versions(PACKAGES + CUDA_PACKAGES if cuda else PACKAGES), "compiler source": _source_digest()}


@functools.cache
def _versions(names: tuple[str, ...]) -> dict[str, str]:
    found = dict.fromkeys(names, "absent")
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@functools.cache
def _source_digest() -> str:
    digest = xxhash.xxh3_64()
    for package in SOURCE_PACKAGES:
        spec = util.find_spec(package)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        for name in sorted(str(path.relative_to(folder)) for path in folder.rglob("*")):
            if (folder / name).is_file() and not _is_litter(name):
                digest.update(name.encode() + b"\0" + (folder / name).read_bytes())
    return digest.hexdigest()


def _is_litter(name: str) -> bool:
    """Return whether Python or an editor left this file among the source."""
    return name.endswith("~") or any(part.startswith((".", "__pycache__")) for part in Path(name).parts)
