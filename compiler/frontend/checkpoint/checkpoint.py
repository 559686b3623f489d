"""The tensors of a safetensors checkpoint, sharded or not."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from precast.compiler.graph.file_tensor import FileTensor
from precast.compiler.source.folder import ModelFolder
from precast.compiler.source.shards import find_shards
from precast.quantize.formats import format_of
from precast.quantize.weight import Weight
from precast.runtime.errors import ModelError

Item = TypeVar("Item")

DTYPES = {
    "F32": ir.DataType.FLOAT,
    "F16": ir.DataType.FLOAT16,
    "BF16": ir.DataType.BFLOAT16,
    "F64": ir.DataType.DOUBLE,
    "F8_E4M3": ir.DataType.FLOAT8E4M3FN,
    "I8": ir.DataType.INT8,
    "U8": ir.DataType.UINT8,
    "I16": ir.DataType.INT16,
    "I32": ir.DataType.INT32,
    "I64": ir.DataType.INT64,
    "BOOL": ir.DataType.BOOL,
}
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
WORDS = (ir.DataType.INT32,)
HEAD = "lm_head.weight"
NO_PART_OF_LOGITS = re.compile(
    r".*\.rotary_emb\.(inv_freq|(cos|sin)_cached)|.*\.attn\.(masked_)?bias|(v_head|mtp)\..*"
    r"|.*embeddings\.(position|token_type)_ids"
)
"""Buffers that transformers computes from the config, RLHF's value head, and a head that predicts further tokens."""


class Checkpoint:
    """Hands out tensors by name, and notices any that the model never asked for."""

    def __init__(self, path: Path, tensors: Mapping[str, FileTensor], note: Callable[[str], object]) -> None:
        self._path = path
        self._tensors = dict(tensors)
        self._unused = set(tensors)
        self.note = note

    @classmethod
    def open(cls, folder: ModelFolder, note: Callable[[str], object] = lambda _: None) -> "Checkpoint":
        """Read the headers of a folder's safetensors."""
        return cls(folder.path, read_shards(folder), note)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_module(self, module: str) -> bool:
        """Return whether any tensor is that module's."""
        return any(name.startswith(f"{module}.") for name in self._tensors)

    def keeps_order(self, module: str) -> bool:
        """Return whether a module's inputs and outputs are in the order that transformers, and so an adapter, has."""
        return True

    def keep_only(self, prefixes: Mapping[str, str]) -> None:
        """Forget the tensors whose names start with none of these, and replace the prefix of the rest."""
        self._tensors = renamed(self._tensors, prefixes)
        self._unused = set(self._tensors)

    def tie_head(self, embedding: str) -> None:
        """Declare that the head is the tensor `embedding`, which the checkpoint may then store under either name."""
        if embedding not in self._tensors and HEAD in self._tensors:
            self._tensors[embedding] = self._tensors.pop(HEAD)
            self._unused.discard(HEAD)

    def size(self, name: str) -> int:
        return math.prod(self._find(name).shape)

    def dtype(self, name: str) -> ir.DataType:
        return self._find(name).dtype

    def take(self, name: str, shape: tuple[int, ...], dtypes: tuple[ir.DataType, ...] = FLOATS) -> FileTensor:
        """Return a tensor that the config says is there with this shape, and mark it as used."""
        tensor = self._find(name)
        if tensor.shape != shape:
            raise ModelError(
                f"{name} has shape {list(tensor.shape)} where config.json implies {list(shape)}. "
                "Check that config.json is this checkpoint's."
            )
        if tensor.dtype not in dtypes:
            raise ModelError(
                f"{name} is stored as {tensor.dtype.name} where config.json implies "
                f"{' or '.join(dtype.name for dtype in dtypes)}. Use a bf16, f16 or f32 checkpoint."
            )
        self._unused.discard(name)
        return tensor

    def take_matrix(self, module: str, outputs: int, inputs: int, *, by_input: bool) -> FileTensor:
        """Return a linear layer's weight, which is [inputs, outputs] if it is stored `by_input`."""
        return self.take(f"{module}.weight", (inputs, outputs) if by_input else (outputs, inputs))

    def take_blocks(
        self, name: str, shape: tuple[int, int], block: tuple[int, int], dtypes: tuple[ir.DataType, ...] = FLOATS
    ) -> Callable[[], NDArray[Any]]:
        """Return a reader for one number to each block of a matrix, which gives them as [outputs, blocks in a row]."""
        grid = (math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1]))
        stored = self._find(name).shape
        squeezed = grid[1] == 1 and len(stored) < 2 and math.prod(stored) == grid[0]
        tensor = self.take(name, stored if squeezed else grid, dtypes)
        return lambda: tensor.read().reshape(grid)[np.arange(shape[0]) // block[0]]

    def skip(self, module: str) -> None:
        """Pass over any tensors of a module that the checkpoint stores although the model never runs it."""
        self._unused = {name for name in self._unused if not name.startswith(f"{module}.")}

    def as_table(self, tensor: FileTensor) -> Weight:
        """Return a tensor that was taken from this checkpoint as a table of embeddings."""
        return Weight(format_of(tensor.dtype), tensor.shape, tensor.read)

    def skip_activation_scales(self, module: str) -> None:
        """Pass over static scales for activations and the KV cache, which Precast's kernels compute as they run."""
        own = [f"{module}.{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point")]
        own += [f"{module}.{part}_scale" for part in ("activation", "input_global", "k", "v")]
        cache = [f"{module.rpartition('.')[0]}.{part}_scale" for part in ("q", "k", "v", "kv")]
        if skipped := self._unused.intersection(own + cache):
            self._unused -= skipped
            self.note("The checkpoint's scales for activations and the KV cache are not used; its weights are kept.")

    def require_all_used(self) -> None:
        """Refuse a tensor that is left over, since the model then computes something that the graph does not."""
        if unused := sorted(name for name in self._unused if self._could_change_logits(name)):
            raise ModelError(
                f"The checkpoint has {len(unused)} tensors that config.json does not account for, such as {unused[0]}. "
                "Check that config.json is this checkpoint's."
            )

    def _could_change_logits(self, name: str) -> bool:
        if NO_PART_OF_LOGITS.fullmatch(name):
            return False
        # AutoGPTQ saves a bias of zeros for every layer that has none.
        return not name.endswith(".bias") or bool(self._tensors[name].read().any())

    def _find(self, name: str) -> FileTensor:
        if name not in self._tensors:
            raise ModelError(f"{self._path} has no tensor {name}. Check that config.json is this checkpoint's.")
        return self._tensors[name]


def renamed(named: Mapping[str, Item], prefixes: Mapping[str, str]) -> dict[str, Item]:
    """Return the items whose names start with one of the prefixes, with that prefix replaced."""
    return {
        new + name.removeprefix(old): item
        for name, item in named.items()
        for old, new in prefixes.items()
        if name.startswith(old)
    }


def read_shards(folder: ModelFolder) -> dict[str, FileTensor]:
    """Return the tensors of all of a checkpoint's files."""
    shards = [read_safetensors(folder.file(shard)) for shard in find_shards(folder)]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def read_safetensors(path: Path) -> dict[str, FileTensor]:
    """Return the tensors that a file's header lists, without reading any.

    The library checks that they fill the rest of the file, in order and with no gaps, which gives their offsets.
    `FileTensor` reads them, since the library's NumPy side has no FP8 and a mapped model would stay in memory.
    """
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            listed = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
    except SafetensorError as error:
        cause = f"{path} is cut short or is not a safetensors file ({error})"
        raise ModelError(f"{cause}. Download or copy it again.") from error
    tensors = {}
    end = path.stat().st_size
    for name, (dtype, shape) in reversed(listed.items()):
        if dtype not in DTYPES:
            cause = f"{name} in {path} is stored as {dtype}, which Precast does not read"
            raise ModelError(f"{cause}. Use a bf16, f16 or f32 checkpoint.")
        end -= math.prod(shape) * DTYPES[dtype].bitwidth // 8
        tensors[name] = FileTensor(path, end, DTYPES[dtype], shape)
    return dict(reversed(tensors.items()))
