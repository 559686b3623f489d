"""peft's `adapter_config.json`, read so that no variant of LoRA passes for the plain one."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from precast.runtime.errors import ModelError

Rank = Annotated[int, msgspec.Meta(gt=0)]

ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
KEY = re.compile(
    r"(base_model\.model\.)?(?P<module>.+?)\.(base_layer\.)?"
    r"(?P<part>lora_(A|B|embedding_A|embedding_B|magnitude_vector)|weight|bias)(\.weight)?"
)
"""The name of a tensor in `ADAPTER_WEIGHTS`."""

DESCRIPTIVE = (
    "auto_mapping",
    "base_model_name_or_path",
    "bias",  # the biases that were trained are in the weights file
    "eva_config",
    "fan_in_fan_out",  # peft overrules it by each layer's type
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
)
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # PiSSA, OLoRA and LoftQ rewrite the base
}
"""Besides these values, a field that `LoraConfig` does not read must be off: null, false or empty."""


class LoraConfig(msgspec.Struct, frozen=True):
    """The fields that shape the result, with peft's defaults. Modules go by their names in transformers."""

    r: Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scaling(self, module: str) -> float:
        """What the product of a module's two factors is multiplied by."""
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether peft would give the module factors. It loads none for any other."""
        if _names(self.exclude_modules, module):
            return False
        if self.target_modules in (None, "all-linear") or (self.ensure_weight_tying and module == "lm_head"):
            return True
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        layer = re.search(r"\.(\d+)\.", module)
        in_layers = not layers or module in list(self.target_modules or ()) or bool(layer and int(layer[1]) in layers)
        return in_layers and _names(self.target_modules, module)

    def copies(self, module: str) -> bool:
        """Whether peft trains a copy of the module, which is then tied to nothing."""
        return any(module.endswith(name) for name in self.modules_to_save or ())


def read_lora_config(fields: dict[str, Any]) -> LoraConfig:
    """Return the config, or raise on any field that asks for more than LoRA, rsLoRA or DoRA."""
    for name, value in sorted(fields.items(), key=lambda field: field[0] != "peft_type"):
        known = name in (*LoraConfig.__struct_fields__, *DESCRIPTIVE)
        if value and not known and value not in IMPLEMENTED.get(name, ()):
            raise unmergeable(f"{ADAPTER_CONFIG} sets {name} to {value!r:.80}, which Precast does not implement")
    try:
        config = msgspec.convert(fields, LoraConfig)
        whole_names = [names for names in (config.target_modules, config.exclude_modules) if isinstance(names, str)]
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ()), *whole_names):
            re.compile(f"({pattern})")
    except (msgspec.ValidationError, re.error) as error:
        raise ModelError(f"{ADAPTER_CONFIG} cannot be read: {str(error).replace('`$.', '`')}. Correct it.") from None
    return config


def unmergeable(cause: str) -> ModelError:
    """Return the error for an adapter that only peft can merge."""
    return ModelError(f"{cause}. Merge the adapter with peft's merge_and_unload(), save the model, and compile that.")


def require_adapter_files(folder: Path) -> None:
    """Raise unless a folder has both of an adapter's files."""
    if not (folder / ADAPTER_CONFIG).is_file():
        found = f"has no {ADAPTER_CONFIG}" if folder.exists() else "does not exist"
        raise ModelError(
            f"{folder} is not an adapter: it {found}. Give the folder that peft saved, or fetch one from the hub "
            "with `hf download NAME --local-dir FOLDER`."
        )
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise pickled_adapter(folder)


def pickled_adapter(where: str | Path) -> ModelError:
    """Return the error for an adapter that has no safetensors."""
    return ModelError(
        f"{where} has an adapter with no {ADAPTER_WEIGHTS}. Precast never opens adapter_model.bin, which can run "
        "code: if you trust it, load and save the adapter with peft, which writes safetensors."
    )


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    matching = (value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(matching, default))


def _names(names: str | list[str] | None, module: str) -> bool:
    """A string is a regular expression for the whole name, and a list holds ends of names."""
    if isinstance(names, str):
        return re.fullmatch(f"({names})", module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names or ())
