"""The files of a peft adapter, and of the base model that it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError
from precast.runtime.lora.config import ADAPTER_CONFIG, ADAPTER_FILES
from precast.runtime.plan.manifest import FileInfo

BASE = "base model/"  # how the base's files are marked among a plan's inputs, if the MODEL is the adapter
LORA = "lora/"  # and how the adapter's are, if the MODEL is the base


class AdapterFolder(ModelFolder):
    """An adapter's folder that holds no model, shown as if its base's files were in it."""

    def __init__(self, own: ModelFolder, base: ModelFolder, *, is_model: bool) -> None:
        super().__init__(own.path if is_model else base.path)
        self._marks = {own: "", base: BASE} if is_model else {own: LORA, base: ""}
        self._own = own
        self._base = base

    def has(self, name: str) -> bool:
        return self._owner(name).has(name)

    def file(self, name: str) -> Path:
        return self._owner(name).file(name)

    def read_json(self, name: str) -> dict[str, Any]:
        return self._owner(name).read_json(name)

    def describe(self) -> dict[str, FileInfo]:
        inputs = {mark + name: x for folder, mark in self._marks.items() for name, x in folder.describe().items()}
        return dict(sorted(inputs.items()))

    def _owner(self, name: str) -> ModelFolder:
        """Return the folder that a file comes from. The config is the base's, and a tokenizer comes whole from one."""
        if name != "config.json" and self._own.has(name):
            return self._own
        of_model = name in ("config.json", "generation_config.json") or ".safetensors" in name
        own_tokenizer = self._own.has("tokenizer.json") or self._own.has("tokenizer_config.json")
        return self._own if name in ADAPTER_FILES or (own_tokenizer and not of_model) else self._base


def has_adapter(folder: ModelFolder) -> bool:
    """Return whether either of an adapter's files is there, since half an adapter is an error, not a plain model."""
    return any(folder.has(name) for name in ADAPTER_FILES)


def named_base(folder: ModelFolder) -> tuple[str, str | None]:
    """Return the model that an adapter was trained on, and its revision if that is pinned."""
    config = folder.read_json(ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    revision = config.get("revision")
    if not name or not isinstance(name, str):
        raise ModelError(
            f"{folder.path} holds an adapter and no model, and {ADAPTER_CONFIG} names no base. "
            "Set base_model_name_or_path there to the base model's folder or hub name."
        )
    return name, str(revision) if revision and not Path(name).expanduser().exists() else None


@contextmanager
def blaming_base(adapter: str, base: str) -> Iterator[None]:
    """Say where the name came from in any error about the base, since the user never typed it."""
    try:
        yield
    except ModelError as error:
        raise type(error)(
            f"{adapter} is an adapter of {base}. {error} "
            f"To use another base, set base_model_name_or_path in {ADAPTER_CONFIG}."
        ) from error
