"""Read the folder that peft saved an adapter in, and refuse by name whatever is more than low-rank products."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import xxhash
from numpy.typing import NDArray

from precast.runtime.errors import ModelError, OptionError
from precast.runtime.lora.config import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    KEY,
    LoraConfig,
    read_lora_config,
    require_adapter_files,
)
from precast.runtime.text.tokenizer import parse_json

LARGEST_CODE = 32767
DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
NO_PART_OF_LOGITS = frozenset(
    {"v_head", "visual", "vision_tower", "audio_tower", "embed_vision", "embed_audio", "multi_modal_projector"}
)
"""RLHF's value head, and the parts of a model that only images and audio pass through."""


@dataclass(frozen=True)
class Factors:
    """What is added to one module's product with x: `(x @ a.T * scales) @ b`.

    Reading them is most of their cost, so they have 16 bits. Integers, with a scale for each rank, lose less than
    float16 does, and every CPU widens them quickly.
    """

    a: NDArray[np.int16]  # [rank, inputs]
    b: NDArray[np.int16]  # [rank, outputs]
    scales: NDArray[np.float32]  # [rank]


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter in memory, which later changes to its folder do not affect."""

    path: Path
    base: str | None  # the model that it was trained on, by its own account
    factors: Mapping[str, Factors]  # by module
    digest: str

    @property
    def nbytes(self) -> int:
        return sum(x.a.nbytes + x.b.nbytes for x in self.factors.values())


def read_adapters(given: object) -> dict[str, Adapter]:
    """Return the adapters of a mapping from names to folders. Those that are already read stay as they are."""
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and name.strip() and isinstance(path, str | os.PathLike | Adapter)
        for name, path in given.items()
    ):
        raise OptionError("lora must map names to the folders of adapters, as in {'support': PATH}.", field="lora")
    return {name: path if isinstance(path, Adapter) else read_adapter(path) for name, path in given.items()}


def read_adapter(path: str | os.PathLike[str]) -> Adapter:
    """Read an adapter that can be applied as requests run."""
    folder = Path(path).expanduser()
    require_adapter_files(folder)
    try:
        settings, content = ((folder / name).read_bytes() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
        fields = parse_json(ADAPTER_CONFIG, settings)
        factors = _read_factors(read_lora_config(fields), content)
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
    except ModelError as error:
        raise ModelError(f"Cannot use the adapter {folder}: {error}") from error
    digest = xxhash.xxh3_128(settings)
    digest.update(content)
    base = fields.get("base_model_name_or_path")
    return Adapter(folder, base if isinstance(base, str) else None, factors, digest.hexdigest())


def _only_merged(cause: str) -> ModelError:
    """Return the error for an adapter that can be merged into a plan, and not applied beside its base."""
    return ModelError(
        f"{cause}, which Precast implements only by merging. Make a plan with `precast compile MODEL --lora PATH`."
    )


def _read_factors(config: LoraConfig, content: bytes) -> dict[str, Factors]:
    if config.use_dora:
        raise _only_merged(f"{ADAPTER_CONFIG} sets use_dora")
    if config.modules_to_save:
        raise _only_merged(f"{ADAPTER_CONFIG} sets modules_to_save")
    try:
        tensors = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ModelError(f"{ADAPTER_WEIGHTS} is cut short or damaged ({error}). Download or copy it again.") from error
    modules: dict[str, dict[str, Any]] = {}
    for key, tensor in sorted(tensors, key=lambda item: ("lora_" not in item[0], item[0])):
        if not (parsed := KEY.fullmatch(key)) or tensor["dtype"] not in DTYPES:
            raise ModelError(f"{ADAPTER_WEIGHTS} has {key}, which is no part of plain LoRA. Merge it with peft.")
        module, part = parsed["module"], parsed["part"]
        if module.removeprefix("model.").partition(".")[0] in NO_PART_OF_LOGITS:
            continue
        if part not in ("lora_A", "lora_B"):
            change = "adapts the embedding" if "embedding" in part else f"replaces the {part} of"
            raise _only_merged(f"It {change} {module}")
        modules.setdefault(module, {})[part] = tensor
    if not modules:
        raise ModelError(f"{ADAPTER_WEIGHTS} holds no tensors for a language model. Save the adapter again.")
    return {module: _factors_of(module, parts, config) for module, parts in modules.items()}


def _factors_of(module: str, parts: dict[str, Any], config: LoraConfig) -> Factors:
    remedy = "Check that the two files are from one run."
    if not config.targets(module):
        raise ModelError(
            f"{ADAPTER_WEIGHTS} has factors for {module}, which {ADAPTER_CONFIG} does not target. {remedy}"
        )
    rank = config.rank(module)
    for part, axis in (("lora_A", 0), ("lora_B", 1)):
        shape = parts[part]["shape"] if part in parts else None
        if shape is None or len(shape) != 2 or shape[axis] != rank or 0 in shape:
            found = "is missing" if shape is None else f"has shape {shape}"
            raise ModelError(f"{module}.{part} {found}, where {ADAPTER_CONFIG} gives it rank {rank}. {remedy}")
    a, a_scales = _quantize(_as_floats(parts["lora_A"]), module)
    b, b_scales = _quantize(_as_floats(parts["lora_B"]).T, module)
    return Factors(a, b, (a_scales * b_scales * config.scaling(module)).astype(np.float32))


def _as_floats(tensor: dict[str, Any]) -> NDArray[np.float32]:
    array = np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
    if tensor["dtype"] == "BF16":  # which NumPy lacks
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False)


def _quantize(rows: NDArray[np.float32], module: str) -> tuple[NDArray[np.int16], NDArray[np.float64]]:
    largest = np.abs(rows).max(axis=1)
    if not np.isfinite(largest).all():
        raise ModelError(f"The factors of {module} hold NaN or infinite values. Use an earlier checkpoint of it.")
    shares = rows / np.where(largest, largest, 1)[:, None]
    return np.rint(shares * LARGEST_CODE).astype(np.int16), largest.astype(np.float64) / LARGEST_CODE
