"""Read a model's files. A model is untrusted data: nothing is executed, and no path leads out of its folder."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from precast.runtime.errors import ModelError
from precast.runtime.plan.manifest import FileInfo
from precast.runtime.text.tokenizer import parse_json

LFS_POINTER = b"version https://git-lfs"
GGUF_MAGIC = b"GGUF"
GGUF_PART = re.compile(r"(.+)-\d{5}-of-(?!0{5})(\d{5})\.gguf")


def split_parts(name: str) -> list[str]:
    """Return all the files of a GGUF model, from the name of any one."""
    if not (part := GGUF_PART.fullmatch(name)):
        return [name]
    return [f"{part[1]}-{i + 1:05}-of-{part[2]}.gguf" for i in range(int(part[2]))]


def describe_file(path: Path) -> FileInfo:
    """Return a file's size and hash, without holding it in memory."""
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
        return FileInfo(file.tell(), digest.hexdigest())


class ModelFolder:
    """The folder that a model's files are in. It remembers which of them a build has used."""

    def __init__(self, path: Path, gguf_file: str | None = None) -> None:
        self.path = path
        self.gguf_file = gguf_file  # if that one file stands for the config, the weights and the tokenizer
        self.used: dict[str, tuple[int, ...]] = {}  # each with its state when it was first used
        self._described: dict[str, FileInfo] = {}

    def has(self, name: str) -> bool:
        """Return whether the folder lists such a file, if only as a broken link."""
        return (self.path / name).is_file() or (self.path / name).is_symlink()

    def file(self, name: str) -> Path:
        """Return the path of a file that must exist. It may be a link, as in the hub's cache."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ModelError(f"The model refers to '{name}', outside {self.path}. Move that file into its folder.")
        path = self.path / name
        if not path.is_file():
            raise ModelError(f"{path} is missing. Copy it there, or download the model again.")
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
        self.used.setdefault(name, _state(path))
        return path

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the object that a JSON file holds."""
        return parse_json(str(self.path / name), self.file(name).read_bytes())

    def describe(self) -> dict[str, FileInfo]:
        """Return the size and hash of each file used so far. Raise if one has been written to since it was used."""
        for name, state in self.used.items():
            if name not in self._described:
                self._described[name] = describe_file(self.path / name)
            if not self.has(name) or _state(self.path / name) != state:
                raise ModelError(f"{self.path / name} changed during the build. Compile again.")
        return dict(sorted(self._described.items()))


def _state(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
