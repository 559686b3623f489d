"""Read the files in which sentence-transformers says what to do before and after a model. Nothing is passed over."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError

MODULES, TRANSFORMER, SETTINGS = FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
MODULE_CONFIGS = "[0-9]*_*/config.json"  # a pattern, like the next
MODULE_WEIGHTS = "[0-9]*_Dense/model.safetensors"

MODES = ("cls", "mean", "max", "lasttoken")
OLD_MODE_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")
ROW_NAMES = ("sentence_embedding", "scores")

Size = Annotated[int, Meta(gt=0)]
Fields = TypeVar("Fields", bound=Struct)


class _Module(Struct, forbid_unknown_fields=True):
    type: str
    path: str = ""
    idx: Any = None
    name: Any = None
    kwargs: Any = None  # the keywords of `encode` that it would be passed


class _Transformer(Struct, forbid_unknown_fields=True):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    modality_config: dict[Literal["text"], dict[str, Literal["forward", "last_hidden_state", "logits"]]] = {}
    module_output_name: Literal["token_embeddings", "scores"] = "token_embeddings"
    unpad_inputs: Any = None


class _Settings(Struct):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None


class Dense(Struct, frozen=True, forbid_unknown_fields=True):
    """A linear layer and its activation, whose weights are in the folder `path`."""

    path: str
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = ROW_NAMES[0]
    module_output_name: str = ROW_NAMES[0]


class Normalize(Struct, frozen=True, forbid_unknown_fields=True):
    """Scales a row to length 1."""

    path: str
    module_input_name: str = ROW_NAMES[0]
    module_output_name: str = ROW_NAMES[0]


@dataclass(frozen=True)
class Modules:
    """All that the files say. A model with none of them has these defaults."""

    pooling: str | None
    layers: tuple[Dense | Normalize, ...]  # after the pooling
    max_length: int | None
    lowercase: bool
    prompts: dict[str, str]
    default_prompt: str | None
    dimensions: int | None  # that are kept of each embedding
    is_cross_encoder: bool
    activation: str | None  # a cross-encoder's, as a class of PyTorch


def read_modules(folder: ModelFolder) -> Modules:
    """Return what a folder's files ask for, or refuse by name whatever of it is not implemented."""
    listed = folder.has(MODULES)  # without it, sentence-transformers reads neither of the others
    settings = _read(folder, SETTINGS, _Settings) if listed else _Settings()
    transformer = _read(folder, TRANSFORMER, _Transformer) if listed else _Transformer()
    prompts = {name: text or "" for name, text in settings.prompts.items()}
    if settings.default_prompt_name not in (None, *prompts):
        raise _unsupported(SETTINGS, f"default_prompt_name {settings.default_prompt_name!r} is not among its prompts")
    pooling = None
    layers: list[Dense | Normalize] = []
    for number, module in enumerate(_list_modules(folder) if listed else ()):
        kind = module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else module.type
        config = f"{module.path}/config.json"
        if (number, kind) == (1, "Pooling"):
            pooling = _read_pooling(folder.read_json(config), config, has_prompts=any(prompts.values()))
        elif pooling and kind in ("Dense", "Normalize"):
            layers.append(_read_layer(folder, module.path, Dense if kind == "Dense" else Normalize))
        elif (number, kind, module.path) != (0, "Transformer", "") and kind != "Dropout":
            raise _unsupported(
                MODULES,
                f"its module {number} is {kind} in {module.path or 'the top folder'}, and Precast takes a Transformer "
                "in the top folder, then Pooling, and then any Dense and Normalize",
            )
    return Modules(
        pooling=pooling,
        layers=tuple(layers),
        max_length=transformer.max_seq_length,
        lowercase=transformer.do_lower_case,
        prompts=prompts,
        default_prompt=settings.default_prompt_name,
        dimensions=settings.truncate_dim,
        is_cross_encoder=settings.model_type == "CrossEncoder",
        activation=settings.activation_fn,
    )


def activation_name(path: str, where: str, known: tuple[str, ...] = ACTIVATIONS) -> str:
    """Return the last part of the path of an activation's class in PyTorch, which must be one of `known`."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in known:
        raise _unsupported(where, f"its activation is {path}, and those implemented are {', '.join(known)}")
    return name


def _list_modules(folder: ModelFolder) -> list[_Module]:
    try:
        return msgspec.json.decode(folder.file(MODULES).read_bytes(), type=list[_Module])
    except msgspec.DecodeError as error:
        raise ModelError(f"{folder.path / MODULES} cannot be read ({error}). Fix it or download it again.") from error


def _read(folder: ModelFolder, name: str, kind: type[Fields], **given: str) -> Fields:
    """Return a file's fields, leaving out those that are null or empty. A file that is missing has none."""
    fields = folder.read_json(name) if folder.has(name) else {}
    try:
        return msgspec.convert({key: value for key, value in fields.items() if value not in (None, {})} | given, kind)
    except msgspec.ValidationError as error:
        raise _unsupported(name, str(error).replace("`$.", "`")) from error


def _read_layer(folder: ModelFolder, path: str, kind: type[Dense | Normalize]) -> Dense | Normalize:
    name = f"{path}/config.json"
    layer = _read(folder, name, kind, path=path)
    if others := {layer.module_input_name, layer.module_output_name}.difference(ROW_NAMES):
        raise _unsupported(name, f"it works on {min(others)}, and Precast gives one row for each text")
    if isinstance(layer, Dense):
        activation_name(layer.activation_function, name)
        if layer.use_residual:
            raise _unsupported(name, "use_residual is not implemented")
    return layer


def _read_pooling(fields: dict[str, Any], name: str, *, has_prompts: bool) -> str:
    switches = [key.removeprefix("pooling_mode_") for key in fields if key.startswith("pooling_mode_") and fields[key]]
    given = fields.get("pooling_mode") or [OLD_MODE_NAMES.get(switch, switch) for switch in switches] or "mean"
    modes = given if isinstance(given, list) else [given]
    if len(modes) != 1 or modes[0] not in MODES:
        raise _unsupported(
            name, f"it pools by {' and '.join(map(str, modes))}, and Precast by one of {', '.join(MODES)}"
        )
    if has_prompts and not fields.get("include_prompt", True) and modes != ["lasttoken"]:
        raise _unsupported(name, "include_prompt is false, and Precast pools a prompt's tokens with the text's")
    return str(modes[0])


def _unsupported(name: str, cause: str) -> ModelError:
    return ModelError(f"Cannot follow {name}: {cause}. docs/embeddings.md lists what is supported.")
