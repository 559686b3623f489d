"""Read a model's files. A model is untrusted data: nothing is executed, and no path leads out of its folder."""

import math
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash

from precast.runtime.errors import ModelError
from precast.runtime.manifest import FileInfo
from precast.runtime.text.tokenizer import parse_json

LFS_POINTER = b"version https://git-lfs"


def describe_file(path: Path) -> FileInfo:
    """Size and hash, read in pieces."""
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
        return FileInfo(file.tell(), digest.hexdigest())


class ModelFolder:
    """The folder that a model's files are in. It remembers which of them a build has used."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.used: set[str] = set()

    def has(self, name: str) -> bool:
        """Whether it lists such a file, if only as a broken link."""
        return (self.path / name).is_file() or (self.path / name).is_symlink()

    def file(self, name: str) -> Path:
        """The path of a file that must exist. It may be a link, as in the hub's cache."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ModelError(f"The model refers to '{name}', outside {self.path}. Move that file into its folder.")
        path = self.path / name
        if not path.is_file():
            raise ModelError(f"{path} is missing. Copy it there, or download the model again.")
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
        self.used.add(name)
        return path

    def read_json(self, name: str) -> dict[str, Any]:
        """A JSON object."""
        return parse_json(str(self.path / name), self.file(name).read_bytes())

    def describe(self) -> dict[str, FileInfo]:
        """The files used so far."""
        return {name: describe_file(self.path / name) for name in sorted(self.used)}


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a file. It is read rather than mapped, so that memory holds one tensor and not the whole model."""

    path: Path
    offset: int
    dtype: ir.DataType
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if (size := self.path.stat().st_size) < self.offset + self.nbytes:
            raise ModelError(
                f"{self.path} is cut short: it has {size:,} bytes, and a tensor ends at {self.offset + self.nbytes:,}. "
                "Download or copy it again."
            )

    @property
    def nbytes(self) -> int:
        return -(-math.prod(self.shape) * self.dtype.bitwidth // 8)

    def read(self) -> np.ndarray[Any, Any]:
        """Its values, with types narrower than a byte unpacked."""
        raw = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if self.dtype.bitwidth < 8:
            return np.asarray(ir.PackedTensor(raw, self.dtype, shape=ir.Shape(self.shape)).numpy())
        return raw.view(self.dtype.numpy()).reshape(self.shape)
