"""Model families. Each module here has `ARCHITECTURES`, from model type to class name, and `describe(config)`."""

import importlib
import pkgutil
import re
from collections.abc import Collection
from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.description import Description
from precast.compiler.frontend.checkpoint.encoder import HEADS
from precast.compiler.frontend.checkpoint.quantized import read_scheme
from precast.compiler.source.folder import ModelFolder
from precast.compiler.source.sentence_transformers import read_modules
from precast.runtime.errors import ModelError

GENERATING = re.compile(r"ForCausalLM|LMHeadModel|ForConditionalGeneration")  # how a decoder's class is named


def describe_checkpoint(folder: ModelFolder) -> tuple[Description, list[str]]:
    """Return what `config.json` describes, and the fields in it that mean nothing to Precast."""
    config = Config(folder.read_json("config.json"))
    return describe_config(config, is_embedder=bool(read_modules(folder).pooling)), config.unread()


def describe_config(config: Config, *, is_embedder: bool = False) -> Description:
    """Return the description that the family of the config's `model_type` reads from it."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    families = {model_type: module for module in modules for model_type in module.ARCHITECTURES}
    if (model_type := config.require("model_type", str)) not in families:
        implemented = ", ".join(sorted(families))
        if config.get("is_encoder_decoder", False):
            raise ModelError(
                f"This {model_type} model is an encoder-decoder. Precast compiles decoders and encoders "
                f"({implemented}): choose one of those, or run this model with ONNX Runtime or transformers."
            )
        raise config.unsupported("model_type", f"the architectures implemented are {implemented}")
    family = families[model_type]
    _check_class(config, family.ARCHITECTURES[model_type], family.ARCHITECTURES.values(), is_embedder)
    description: Description = replace(family.describe(config), scheme=read_scheme(config), is_embedder=is_embedder)
    config.refuse_unimplemented()
    return description


def _check_class(config: Config, usual: str, classes: Collection[str], is_embedder: bool) -> None:
    """Refuse a checkpoint whose head is not implemented. `classes` are its family's, and `usual` its model type's."""
    if GENERATING.search(usual):
        bare = [GENERATING.sub(end, name) for name in classes for end in ("Model", "TextModel")] if is_embedder else []
        accepted = [*classes, *bare]
        advice = f"only {usual} generates text, and a model that embeds needs its modules.json"
    else:
        accepted = [name.removesuffix("Model") + head for name in classes for head in HEADS]
        advice = f"the classes implemented are {', '.join(usual.removesuffix('Model') + head for head in HEADS)}"
    named = {str(name).lower() for name in config.optional("architectures", list) or [usual]}
    if not named.intersection(map(str.lower, accepted)):
        raise config.unsupported("architectures", advice)
