"""The metadata of a GGUF file, and where its tensors are.

The `gguf` package's own reader makes several arrays for each token, which takes 20 s for Llama 3's vocabulary.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from precast.compiler.frontend.gguf.tensor import FLOAT_TYPES, OTHER_QUANTIZATION, GgufTensor
from precast.compiler.source.folder import GGUF_MAGIC, ModelFolder, split_parts
from precast.runtime.errors import ModelError

VERSIONS = (2, 3)
MAX_HEADER_BYTES = 1 << 28
MAX_VALUES = 1 << 22  # in all of a header's arrays; the largest vocabularies and their merges take a quarter of that
MAX_ENTRIES = 1 << 16  # of metadata, and of tensors
MAX_AXES = 4
CONVERT = "Convert the model again with llama.cpp's convert_hf_to_gguf.py, or compile its checkpoint."


@dataclass(frozen=True)
class Header:
    """A GGUF file's header. A split model's has the first part's metadata, and the tensors of all parts."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_header(folder: ModelFolder) -> Header:
    """Read the header of the folder's GGUF file. Every tensor is checked to be there, and none is read."""
    assert folder.gguf_file is not None
    first, *others = (_read_part(folder.file(name)) for name in split_parts(folder.gguf_file))
    if (count := first.metadata.get("split.count") or 1) != 1 + len(others):
        raise ModelError(
            f"{first.path} is one of {count} parts of a model. "
            "Keep them in one folder under their first names, which end like -00001-of-00003.gguf."
        )
    tensors = {name: tensor for part in (first, *others) for name, tensor in part.tensors.items()}
    return Header(first.path, first.metadata, tensors)


def _read_part(path: Path) -> Header:
    with path.open("rb") as file:
        if file.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise ModelError(
                f"{path} is not a GGUF file: it does not start with 'GGUF'. It may be a saved web page, "
                "or the older GGML format. Download the model's .gguf file itself."
            )
        with mmap.mmap(file.fileno(), min(path.stat().st_size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as content:
            try:
                return _parse(path, _Cursor(content))
            except (struct.error, ValueError, TypeError, ArithmeticError, RecursionError) as error:
                raise ModelError(f"{path} is cut short or damaged in its header. Download or copy it again.") from error


def _parse(path: Path, cursor: "_Cursor") -> Header:
    _, version, tensor_count, field_count = cursor.unpack("<4sIQQ")
    if version not in VERSIONS:
        kind = f"version {version}" if version & 0xFFFF else "big-endian"
        raise ModelError(f"{path} is {kind} GGUF, and Precast reads little-endian versions 2 and 3. {CONVERT}")
    if max(tensor_count, field_count) > MAX_ENTRIES:
        raise ValueError("too many entries")
    metadata = {cursor.text(): cursor.value(*cursor.unpack("<I")) for _ in range(field_count)}
    listed: list[Any] = [(cursor.text(), cursor.shape(), *cursor.unpack("<IQ")) for _ in range(tensor_count)]
    start = cursor.offset + -cursor.offset % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    tensors = {}
    for name, shape, number, offset in listed:
        if number not in GGML_QUANT_SIZES:
            cause = f"{name} in {path} has type {number}, which the gguf package does not know"
            raise ModelError(f"{cause}. {OTHER_QUANTIZATION}")
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[number][0]:
            raise ValueError(f"{name} is not made of whole blocks")
        dtype = FLOAT_TYPES.get(number, ir.DataType.FLOAT)
        tensors[name] = GgufTensor(path, start + offset, dtype, shape, GGMLQuantizationType(number))
    return Header(path, metadata, tensors)


class _Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self._content = content
        self.offset = 0
        self._values = 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout, self._content, self.offset)
        self.offset += struct.calcsize(layout)
        return values

    def text(self) -> str:
        return self._take(*self.unpack("<Q")).decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        (axes,) = self.unpack("<I")
        if axes > MAX_AXES:
            raise ValueError("too many axes")
        return self.unpack(f"<{axes}Q")[::-1]

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(kind, 1)[0]
        kind, count = self.unpack("<IQ")
        self._values += count
        if self._values > MAX_VALUES:
            raise ValueError("too many values")
        if kind in GGUFReader.gguf_scalar_to_np:
            return self._numbers(kind, count)
        return [self.value(kind) for _ in range(count)]

    def _numbers(self, kind: int, count: int) -> list[Any]:
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _take(self, size: int) -> bytes:
        start = self.offset
        self.offset = self.offset + size
        if self.offset > len(self._content):
            raise ValueError("past the end of the file, or of any real header")
        return self._content[start : self.offset]
