"""Find the MODEL that a user named, on disk or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from precast.compiler import hub
from precast.compiler.files import ModelFolder
from precast.runtime.errors import ModelError, OptionError
from precast.runtime.text import tokenizer

HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
HUB_SETTINGS = ["config.json", "chat_template.json", *tokenizer.FILES]
HUB_WEIGHTS = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]


@dataclass(frozen=True)
class Source:
    """A checkpoint folder, or an ONNX file with its tokenizer beside it."""

    name: str
    location: str  # an absolute path or a hub name
    folder: ModelFolder
    onnx_file: str | None = None
    revision: str | None = None  # the hub's commit


def find_source(
    model: str | os.PathLike[str], revision: str | None, *, vet: Callable[[ModelFolder], object], progress: bool
) -> Source:
    """`vet` sees a hub model's settings before its weights are downloaded, and raises if they are no use."""
    if source := local_source(model, revision):
        return source
    settings = hub.download(str(model), revision, HUB_SETTINGS, progress=False)
    vet(ModelFolder(settings))
    folder = hub.download(str(model), revision, [*HUB_SETTINGS, *HUB_WEIGHTS], progress=progress)
    return _watched(Source(Path(model).name, str(model), ModelFolder(folder), revision=folder.name))


def local_source(model: str | os.PathLike[str], revision: str | None) -> Source | None:
    """The model on disk, or None if that is a hub name."""
    path = Path(model).expanduser()
    if path.exists():
        if revision:
            raise OptionError(f"--revision is for hub models, and {path} is on disk. Leave it out.", field="revision")
        return _watched(_local(path.absolute()))
    if not HUB_NAME.fullmatch(str(model)) or path.suffix == ".onnx":
        raise ModelError(f"{model} does not exist. Give a checkpoint folder, an .onnx file or a hub name (owner/name).")
    return None


def _watched(source: Source) -> Source:
    """Count as inputs the files whose mere presence can change a build, whether or not this build reads them."""
    for name in (*HUB_SETTINGS, source.onnx_file or "model.safetensors"):
        if source.folder.has(name):
            source.folder.file(name)
    return source


def _local(path: Path) -> Source:
    if path.is_file():
        if path.suffix != ".onnx":
            raise ModelError(f"{path} is not an .onnx file. For a checkpoint, give its folder.")
        name = path.parent.resolve().name if path.stem == "model" else path.stem
        return Source(name, str(path), ModelFolder(path.parent), onnx_file=path.name)
    graphs = sorted(file.name for file in path.glob("*.onnx"))
    if any(path.glob("*.safetensors")) or not graphs:
        return Source(path.resolve().name, str(path), ModelFolder(path))
    if len(graphs) > 1:
        raise ModelError(f"{path} holds several ONNX files ({', '.join(graphs)}). Name the one to compile.")
    return Source(path.resolve().name, str(path), ModelFolder(path), onnx_file=graphs[0])


def read_tokenizer_files(folder: ModelFolder) -> dict[str, bytes]:
    """The files that `Tokenizer` reads, with what older models keep elsewhere folded in."""
    if not folder.has("tokenizer.json"):
        raise ModelError(
            f"{folder.path} has no tokenizer.json. Copy the model's there, or write it with transformers: "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
        )
    files = {name: folder.file(name).read_bytes() for name in tokenizer.FILES if folder.has(name)}
    if "chat_template.jinja" not in files and folder.has("chat_template.json"):
        files["chat_template.jinja"] = str(folder.read_json("chat_template.json").get("chat_template", "")).encode()
    generation = folder.read_json("generation_config.json") if "generation_config.json" in files else {}
    if generation.get("eos_token_id") is None and folder.has("config.json"):
        generation["eos_token_id"] = folder.read_json("config.json").get("eos_token_id")
        files["generation_config.json"] = json.dumps(generation, indent=2).encode()
    return files


def checked_tokenizer_files(source: Source, vocabulary: int) -> dict[str, bytes]:
    """A plan that could not be opened, or could not chat, should fail now and not when it is deployed."""
    files = read_tokenizer_files(source.folder)
    loaded = tokenizer.Tokenizer(files)
    if loaded.has_chat_template:
        _ = loaded.chat_template
    if loaded.num_ordinary_tokens > vocabulary:
        raise ModelError(
            f"tokenizer.json has {loaded.num_ordinary_tokens:,} tokens and the model only {vocabulary:,}. "
            "Use the model's own tokenizer."
        )
    return files
