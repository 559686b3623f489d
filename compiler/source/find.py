"""Find the MODEL that a user named, on disk or on the Hugging Face hub."""

import glob
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from precast.compiler.source import hub, sentence_transformers
from precast.compiler.source.adapter import (
    AdapterFolder,
    blaming_base,
    has_adapter,
    named_base,
)
from precast.compiler.source.folder import GGUF_MAGIC, GGUF_PART, ModelFolder, split_parts
from precast.compiler.source.model_kind import require_language_model
from precast.compiler.source.shards import INDEX, SINGLE, find_shards, weights_entry
from precast.runtime.errors import ModelError, OptionError
from precast.runtime.lora.config import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    ADAPTER_WEIGHTS,
    pickled_adapter,
    read_lora_config,
    require_adapter_files,
)
from precast.runtime.lora.fit import require_same_base
from precast.runtime.plan.report import Origin
from precast.runtime.text import tokenizer

HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*(:[\w./-]+)?)?")  # a tag after the colon picks a GGUF or ONNX file
HUB_SETTINGS = ["config.json", "chat_template.json", *tokenizer.FILES, "vocab.txt", *sentence_transformers.FILES]
USUAL_ONNX = ("model.onnx", "onnx/model.onnx")
GENAI_CONFIG = "genai_config.json"  # what the ONNX Runtime GenAI builder writes in place of config.json
WEIGHTS = re.compile(r"(model|pytorch_model|.*-of-\d+)\.(safetensors|bin)(\.index\.json)?")
PICKLES = (".bin", ".pt", ".pth", ".ckpt")
OLD_TOKENIZERS = ("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt")

Vet = Callable[[ModelFolder], object]


@dataclass(frozen=True)
class Source:
    """A checkpoint folder, a GGUF file, or an ONNX file with its tokenizer beside it."""

    name: str
    location: str  # an absolute path or a hub name
    folder: ModelFolder
    onnx_file: str | None = None
    revision: str | None = None  # the hub's commit
    requested_revision: str | None = None
    needs_base: bool = False  # it is an adapter, for a model that is elsewhere
    base: "Source | None" = None  # that model, once `find_source` has found it
    lora: str | None = None  # the absolute path of an adapter to merge into it

    @property
    def origin(self) -> Origin:
        """Where the model was found, for a plan's report."""
        base = self.base.origin if self.base else None
        return Origin(self.location, self.requested_revision, self.revision, base, self.lora)

    @property
    def gguf_file(self) -> str | None:
        """The name of the GGUF file, or of a split model's first part."""
        return self.folder.gguf_file


def find_source(
    model: str | os.PathLike[str], revision: str | None, *, vet: Vet, progress: bool, lora: Path | None = None
) -> Source:
    """Find a model, and an adapter's base. `vet` may refuse a hub checkpoint's config before its weights download."""
    model, revision = hub.from_address(os.fspath(model), revision)
    if lora:
        return _find_with_adapter(model, revision, vet, progress, lora)
    source = _find(model, revision, vet, progress)
    if not source.needs_base:
        return source
    if not source.folder.has(ADAPTER_WEIGHTS):
        raise pickled_adapter(source.location)
    read_lora_config(source.folder.read_json(ADAPTER_CONFIG))  # refuses a variant before its base is downloaded
    name, pinned = named_base(source.folder)
    with blaming_base(source.location, name):
        base = _find(name, pinned, vet, progress, needs_tokenizer=not source.folder.has("tokenizer.json"))
        if base.gguf_file or base.onnx_file or has_adapter(base.folder):
            raise ModelError("It is not a plain checkpoint.")
    return replace(source, folder=AdapterFolder(source.folder, base.folder, is_model=True), base=base)


def find_adapter(path: Path) -> ModelFolder:
    """Return the folder that `--lora` names."""
    require_adapter_files(path := path.expanduser().absolute())
    source = _track_inputs(_local_path(path))
    if not source.needs_base:
        raise ModelError(f"{path} holds a model beside its adapter. Compile it as the MODEL, with no --lora.")
    return source.folder


def merged_name(name: str, lora: Path | None) -> str:
    """Return the name of a model with any adapter merged into it."""
    return f"{name}-{lora.expanduser().resolve().name}" if lora else name


def _find_with_adapter(model: str, revision: str | None, vet: Vet, progress: bool, lora: Path) -> Source:
    adapter = find_adapter(lora)
    read_lora_config(fields := adapter.read_json(ADAPTER_CONFIG))  # both are refused before the model is downloaded
    require_same_base(lora, fields.get("base_model_name_or_path"), identify(model, revision)[1])
    base = _find(model, revision, vet, progress, needs_tokenizer=not adapter.has("tokenizer.json"))
    if base.gguf_file or base.onnx_file or has_adapter(base.folder):
        raise ModelError(
            f"--lora merges into a plain checkpoint, and {model} is not one. Give the checkpoint, or leave --lora "
            "out here and give it to `precast serve` or `precast run`."
        )
    folder = AdapterFolder(adapter, base.folder, is_model=False)
    return replace(base, name=merged_name(base.name, lora), folder=folder, lora=str(adapter.path))


def _find(model: str, revision: str | None, vet: Vet, progress: bool, *, needs_tokenizer: bool = True) -> Source:
    if source := local_source(model, revision):
        return source
    repository, tag = split_tag(model)
    settings = hub.download(repository, revision, [*HUB_SETTINGS, sentence_transformers.MODULE_CONFIGS], progress=False)
    files = hub.list_files(repository, settings)
    require_language_model(repository, ModelFolder(settings), files)
    commit = settings.name  # a branch could move between downloads
    entry = weights_entry(ModelFolder(settings)) or next((name for name in (SINGLE, INDEX) if name in files), None)
    needs_base = False
    gguf_file = None
    if onnx_file := _choose_onnx(repository, tag, files) if tag or not entry else None:
        weights = [name for name in files if name.startswith(onnx_file) or name == GENAI_CONFIG]  # with its data
    elif gguf_file := _choose_gguf(repository, tag, files) if tag or not entry else None:
        weights = split_parts(gguf_file)
    elif ADAPTER_CONFIG in files and (not entry or _names_another_base(repository, commit)):
        weights = list(ADAPTER_FILES)
        needs_base = True
    elif entry:
        vet(ModelFolder(settings))
        if needs_tokenizer and {"tokenizer.json", "vocab.txt"}.isdisjoint(files):
            raise missing_tokenizer(repository, files)
        weights = [entry, *ADAPTER_FILES]
        if entry.endswith(".index.json"):
            index = hub.download(repository, commit, [glob.escape(entry)], progress=False)
            weights += find_shards(ModelFolder(index))
    else:
        raise _no_weights(repository, files)
    patterns = [*HUB_SETTINGS, sentence_transformers.MODULE_WEIGHTS, *map(glob.escape, weights)]
    path = hub.download(repository, commit, patterns, progress=progress)
    source = Source(hub_model_name(model), model, ModelFolder(path, gguf_file), onnx_file, needs_base=needs_base)
    return _track_inputs(replace(source, revision=path.name, requested_revision=revision))


def _names_another_base(repository: str, commit: str) -> bool:
    """Return whether an adapter's base is another repository, which transformers then loads in place of this one."""
    folder = ModelFolder(hub.download(repository, commit, [ADAPTER_CONFIG], progress=False))
    return folder.read_json(ADAPTER_CONFIG).get("base_model_name_or_path") not in (None, "", repository)


def split_tag(model: str) -> tuple[str, str]:
    """Return a hub name's repository and its tag, which may be empty."""
    repository, _, tag = model.partition(":")
    return repository, tag


def hub_model_name(model: str) -> str:
    """Return the name that a hub model's plans get."""
    return "-".join(Path(part).name.removesuffix(".gguf").removesuffix(".onnx") for part in split_tag(model) if part)


def identify(model: str, revision: str | None) -> tuple[str, str]:
    """Return a model's name and its location, without a download."""
    source = local_source(model, revision)
    return (source.name, source.location) if source else (hub_model_name(model), model)


def local_source(model: str | os.PathLike[str], revision: str | None) -> Source | None:
    """Return the model on disk, or None if `model` is a hub name."""
    path = Path(model).expanduser()
    if path.exists():
        if revision:
            raise OptionError(f"--revision is for hub models, and {path} is on disk. Leave it out.", field="revision")
        return _track_inputs(_local_path(path.absolute()))
    if not HUB_NAME.fullmatch(str(model)) or split_tag(str(model))[0].endswith((".onnx", ".gguf")):
        raise ModelError(
            f"{model} does not exist. Give a checkpoint folder, an .onnx or .gguf file, or a hub name (owner/name)."
        )
    return None


def _track_inputs(source: Source) -> Source:
    """Count as inputs the files whose mere presence can change a build, whether or not this build reads them."""
    weights = [source.onnx_file] if source.onnx_file else [SINGLE, INDEX, *ADAPTER_FILES]
    for name in (*tokenizer.FILES, source.gguf_file) if source.gguf_file else (*HUB_SETTINGS, GENAI_CONFIG, *weights):
        if source.folder.has(name):
            source.folder.file(name)
    return source


def _local_path(path: Path) -> Source:
    if path.is_file():
        return _local_file(path)
    name = path.resolve().name
    files = sorted(file.name for file in path.glob("*"))
    graphs = [file for file in files if file.endswith(".onnx")]
    ggufs = _gguf_models(files)
    if not (graphs or ggufs):
        graphs = [file for file in USUAL_ONNX if (path / file).is_file()]
    if any(file.endswith(".safetensors") for file in files) or not (graphs or ggufs):
        folder = ModelFolder(path)
        require_language_model(str(path), ModelFolder(path), files)
        alone = has_adapter(folder) and not any(map(WEIGHTS.fullmatch, files)) and weights_entry(folder) not in files
        return Source(name, str(path), folder, needs_base=alone)
    if len(found := graphs or ggufs) > 1:
        kind = "ONNX" if graphs else "GGUF"
        raise ModelError(f"{path} holds several {kind} files ({', '.join(found)}). Name the one to compile.")
    if graphs:
        return Source(name, str(path), ModelFolder(path), onnx_file=graphs[0])
    return Source(name, str(path), ModelFolder(path, ggufs[0]))


def _local_file(path: Path) -> Source:
    stem = part[1] if (part := GGUF_PART.fullmatch(path.name)) else path.stem
    name = path.parent.resolve().name if stem == "model" else stem
    if path.suffix == ".onnx" and _is_in_hub_layout(path):
        name = path.parents[1].resolve().name if stem == "model" else stem
        return Source(name, str(path), ModelFolder(path.parents[1]), onnx_file=f"onnx/{path.name}")
    if path.suffix == ".onnx":
        return Source(name, str(path), ModelFolder(path.parent), onnx_file=path.name)
    with path.open("rb") as file:
        if path.suffix == ".gguf" or file.read(len(GGUF_MAGIC)) == GGUF_MAGIC:  # Ollama's files have no suffix
            return Source(name, str(path), ModelFolder(path.parent, split_parts(path.name)[0]))
    raise ModelError(f"{path} is not an .onnx file or a .gguf file. For a checkpoint, give its folder.")


def _is_in_hub_layout(graph: Path) -> bool:
    """Return whether an ONNX file is in the folder `onnx` of a model whose other files are one folder up."""
    if graph.parent.name != "onnx":
        return False
    has_tokenizer = graph.with_name("tokenizer.json").exists()
    return (graph.parents[1] / (sentence_transformers.MODULES if has_tokenizer else "config.json")).exists()


def _choose_onnx(repository: str, tag: str, files: Collection[str]) -> str | None:
    """Return the ONNX file that a tag names, or the usual one of a repository that has no other kind of weights."""
    if not tag.endswith(".onnx"):
        has_others = tag or ADAPTER_CONFIG in files or _gguf_models(files)
        return None if has_others else next((name for name in USUAL_ONNX if name in files), None)
    if found := next((name for name in (tag, f"onnx/{tag}") if name in files), None):
        return found
    others = ", ".join(name for name in files if name.endswith(".onnx")) or "none"
    raise ModelError(f"{repository} has no {tag}. Name one of its ONNX files ({others}), or leave that out.")


def _gguf_models(files: Collection[str]) -> list[str]:
    """Return the first file of each GGUF model. Image encoders and importance matrices are not models."""
    models = (name for name in files if name.endswith(".gguf") and not re.search(r"mmproj|imatrix\.gguf|^\._", name))
    return sorted({split_parts(name)[0] for name in models})


def _choose_gguf(repository: str, tag: str, files: Collection[str]) -> str | None:
    """Return the GGUF file that a tag picks by its name or its ending, or None if the repository has none."""
    models = _gguf_models(files)
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}((-\d{{5}}-of-\d{{5}})?\.gguf)?$", re.IGNORECASE)
    chosen = [name for name in models if name == tag] or [name for name in models if not tag or ending.search(name)]
    if tag and not models:
        raise ModelError(f"{repository} has no GGUF files for ':{tag}' to choose from. Leave it out.")
    if models and len(chosen) != 1:
        raise ModelError(
            f"{repository} has these GGUF files: {', '.join(chosen or models)}. "
            f"Choose one by its name or by how that ends, as in {repository}:{(chosen or models)[0]}."
        )
    return next(iter(chosen), None)


def _no_weights(repository: str, files: Collection[str]) -> ModelError:
    if graphs := [name for name in files if name.endswith(".onnx")]:
        return ModelError(
            f"{repository} has ONNX files, but no model.onnx or model.safetensors. Name one, as in "
            f"{repository}:{graphs[0]}. If its tokenizer is not in the top folder, fetch them with "
            f"`hf download {repository} --local-dir FOLDER`, and name the file there."
        )
    if any(name.endswith(PICKLES) for name in files) and not any(name.endswith(".safetensors") for name in files):
        return ModelError(
            f"{repository} has only pickled weights, which can run code and which Precast never opens. If you trust "
            f'them, write safetensors with transformers: AutoModelForCausalLM.from_pretrained("{repository}")'
            ".save_pretrained(FOLDER), the same for AutoTokenizer, and compile FOLDER."
        )
    return ModelError(f"{repository} has no model.safetensors and no GGUF file. Name a repository with a whole model.")


def missing_tokenizer(where: str | Path, files: Collection[str]) -> ModelError:
    """Return the error for a folder or repository that has these files and no `tokenizer.json`."""
    fetch = "" if isinstance(where, Path) else f"Fetch it with `hf download {where} --local-dir FOLDER`. "
    if old := [name for name in OLD_TOKENIZERS if name in files]:
        return ModelError(
            f"{where} has no tokenizer.json, only {' and '.join(old)}. {fetch}"
            "Convert the tokenizer with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
        )
    return ModelError(
        f"{where} has no tokenizer.json. {fetch}Copy the model's there, or write it with transformers: "
        "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
    )
