"""A checkpoint with a peft LoRA adapter, which is merged into each tensor as that is read.

The result is what peft computes with the adapter loaded. Merged tensors are float32, since bfloat16 would round away
much of a small update.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.checkpoint import (
    FLOATS,
    HEAD,
    Checkpoint,
    read_safetensors,
    read_shards,
    renamed,
)
from precast.compiler.graph.file_tensor import FileTensor
from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError
from precast.runtime.lora.config import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    KEY,
    LoraConfig,
    pickled_adapter,
    read_lora_config,
    unmergeable,
)

EMBEDDINGS = (".embed_tokens", ".wte")
SLAB_ROWS = 64


@dataclass(frozen=True)
class Update:
    """What the adapter holds for one module: factors, or a whole `weight` or `bias`."""

    module: str  # as the adapter's config knows it
    parts: dict[str, FileTensor] = field(default_factory=dict)


@dataclass(frozen=True)
class MergedTensor(FileTensor):
    """A weight plus `scaling * b @ a`. DoRA then gives each output's weights the length in `magnitude`."""

    base: FileTensor
    a: FileTensor  # [rank, inputs]
    b: FileTensor  # [outputs, rank]
    magnitude: FileTensor | None  # [outputs]
    scaling: float
    by_input: bool  # it is [inputs, outputs], as an embedding and GPT-2's layers are

    def __post_init__(self) -> None:
        """Skip the check of the file's length, which each part has made for itself."""

    def column_part(self, index: int, parts: int) -> Self:
        raise unmergeable("The adapter changes embed_tokens_per_layer, which Precast does not implement")

    def read(self) -> NDArray[np.float32]:
        # BLAS adds in an order that depends on the CPU. On a grid this coarse, float64 sums are exact in any order.
        bits = (53 - (self.a.shape[0] - 1).bit_length()) // 2
        a = _on_grid(self.a.read().T, bits).T
        b = _on_grid(self.b.read(), bits)
        merged = self.base.read().astype(np.float32, copy=False)
        by_output = merged.T if self.by_input else merged
        for start in range(0, len(b), SLAB_ROWS):
            rows = slice(start, start + SLAB_ROWS)
            by_output[rows] += self.scaling * (b[rows] @ a)
        if self.magnitude:
            by_output *= (self.magnitude.read().astype(np.float32) / np.linalg.norm(by_output, axis=1))[:, None]
        return merged


class LoraCheckpoint(Checkpoint):
    """Hands out merged tensors, and notices any part of the adapter that was not merged."""

    def __init__(self, folder: ModelFolder, note: Callable[[str], object]) -> None:
        self._config = read_adapter(folder)
        super().__init__(folder.path, read_shards(folder), note)
        # GPT-2's checkpoints may leave out a prefix that its modules have.
        prefix = "" if any(name.startswith("transformer.") for name in self._tensors) else "transformer."
        self._updates: dict[str, Update] = {}
        for key, tensor in read_safetensors(folder.file(ADAPTER_WEIGHTS)).items():
            if not (parsed := KEY.fullmatch(key)) or tensor.dtype not in FLOATS:
                raise unmergeable(f"{ADAPTER_WEIGHTS} has the tensor {key}, which is no part of plain LoRA")
            if not (module := parsed["module"]).startswith("v_head."):
                self._updates.setdefault(module.removeprefix(prefix), Update(module)).parts[parsed["part"]] = tensor
        if not self._updates:
            raise ModelError(f"{folder.path / ADAPTER_WEIGHTS} holds no tensors. Save the adapter again.")
        self._merged: set[FileTensor] = set()
        note(f"The LoRA adapter is merged into {len(self._updates)} modules.")

    def vocab_size(self, default: int) -> int:
        """Return the vocabulary's size. An adapter that was trained with added tokens holds a larger embedding."""
        tables = [own.parts.get("weight") for own in self._updates.values() if own.module.endswith(EMBEDDINGS)]
        return next((table.shape[0] for table in tables if table and table.shape), default)

    def keep_only(self, prefixes: Mapping[str, str]) -> None:
        """Also forget the updates of the parts that are dropped. Any other update stays, so that it is noticed."""
        parts = {
            name.removeprefix("model.").partition(".")[0] for name in self._tensors if not name.startswith((*prefixes,))
        }
        super().keep_only(prefixes)
        updates = {f"{module}.": update for module, update in self._updates.items()}
        others = {
            module: update
            for module, update in updates.items()
            if not module.startswith((*prefixes,)) and module.removeprefix("model.").partition(".")[0] not in parts
        }
        self._updates = {module[:-1]: update for module, update in (renamed(updates, prefixes) | others).items()}

    def tie_head(self, embedding: str) -> None:
        """Give the embedding and the head a name each, since peft adapts them apart. If equal, they stay tied."""
        super().tie_head(embedding)
        table, head = (self._updates.get(name.removesuffix(".weight")) for name in (embedding, HEAD))
        if not (head or (table and not self._config.ensure_weight_tying)):
            return
        if HEAD in self and not np.array_equal(self._find(HEAD).read(), self._find(embedding).read()):
            return  # transformers leaves them untied
        self._tensors[HEAD] = self._find(embedding)
        for update in filter(None, (table, head)):
            if "weight" in update.parts and not self._config.copies(update.module):  # it is loaded into what they share
                self._tensors[embedding] = self._tensors[HEAD] = update.parts["weight"]

    def take(self, name: str, shape: tuple[int, ...], dtypes: tuple[ir.DataType, ...] = FLOATS) -> FileTensor:
        return self._take(name, shape, dtypes, by_input=False)

    def take_matrix(self, module: str, outputs: int, inputs: int, *, by_input: bool) -> FileTensor:
        shape = (inputs, outputs) if by_input else (outputs, inputs)
        return self._take(f"{module}.weight", shape, FLOATS, by_input=by_input)

    def require_all_used(self) -> None:
        super().require_all_used()
        for update in self._updates.values():
            if left := [part for part, tensor in update.parts.items() if tensor not in self._merged]:
                raise unmergeable(f"The adapter has {update.module}.{left[0]}, which fits no tensor of the base model")

    def _take(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[ir.DataType, ...], *, by_input: bool
    ) -> FileTensor:
        module, _, role = name.rpartition(".")
        if not (update := self._updates.get(module)):
            return super().take(name, shape, dtypes)
        if dtypes != FLOATS:
            raise ModelError(
                f"The adapter changes {module}, which the base model has quantized. Set base_model_name_or_path in "
                f"{ADAPTER_CONFIG} to the unquantized model, and compile the adapter alone."
            )
        if role in update.parts:
            self._tensors[name] = self._part(update, role, shape)
        tensor = super().take(name, shape, dtypes)
        if role != "weight" or len(shape) != 2 or not update.parts.keys() - {"weight", "bias"}:
            return tensor
        return self._merge(tensor, update, by_input=by_input)

    def _merge(self, base: FileTensor, update: Update, *, by_input: bool) -> MergedTensor:
        config = self._config
        is_embedding = "lora_embedding_A" in update.parts
        if not config.targets(update.module):
            raise ModelError(
                f"{ADAPTER_WEIGHTS} has factors for {update.module}, which {ADAPTER_CONFIG} does not target. "
                "Check that the two are from one run."
            )
        if is_embedding and config.use_dora:
            raise unmergeable(f"{ADAPTER_CONFIG} sets use_dora, which Precast does not implement for an embedding")
        stem = "lora_embedding" if is_embedding else "lora"
        rank = config.rank(update.module)
        by_input = by_input or is_embedding
        outputs, inputs = base.shape[::-1] if by_input else base.shape
        return MergedTensor(
            base.path,
            base.offset,
            ir.DataType.FLOAT,
            base.shape,
            base=base,
            a=self._part(update, f"{stem}_A", (rank, inputs)),
            b=self._part(update, f"{stem}_B", (outputs, rank)),
            magnitude=self._part(update, "lora_magnitude_vector", (outputs,)) if config.use_dora else None,
            scaling=config.scaling(update.module),
            by_input=by_input,
        )

    def _part(self, update: Update, part: str, shape: tuple[int, ...]) -> FileTensor:
        if not (tensor := update.parts.get(part)) or tensor.shape != shape:
            found = f"has shape {list(tensor.shape)}" if tensor else "is missing"
            raise ModelError(
                f"The adapter's {update.module}.{part} {found}, where the base model and {ADAPTER_CONFIG} imply "
                f"{list(shape)}. Check that this is the model that the adapter was trained on."
            )
        self._merged.add(tensor)
        return tensor


def read_adapter(folder: ModelFolder) -> LoraConfig:
    """Return the config of a folder's adapter, which must be one that can be merged."""
    config = read_lora_config(folder.read_json(ADAPTER_CONFIG))
    if not folder.has(ADAPTER_WEIGHTS):
        raise pickled_adapter(folder.path)
    return config


def _on_grid(matrix: NDArray[Any], bits: int) -> NDArray[np.float64]:
    """Round each row to fixed point, with that many bits for its largest value."""
    wide = matrix.astype(np.float64)
    shift = bits - np.frexp(np.abs(wide).max(axis=1, keepdims=True))[1]
    return np.asarray(np.ldexp(np.rint(np.ldexp(wide, shift)), -shift))
