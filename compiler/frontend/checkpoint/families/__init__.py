"""Model families. Each module here has `ARCHITECTURES`, from model type to class name, and `describe(config)`."""

import importlib
import pkgutil
import re
from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.description import Description
from precast.compiler.frontend.checkpoint.quantized import read_scheme
from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError

ENCODERS = re.compile(r"\w*bert[\w-]*|xlm-roberta[\w-]*|electra|mpnet|longformer")


def describe_checkpoint(folder: ModelFolder) -> tuple[Description, list[str]]:
    """Return what `config.json` describes, and the fields in it that mean nothing to Precast."""
    config = Config(folder.read_json("config.json"))
    return describe_config(config), config.unread()


def describe_config(config: Config) -> Description:
    """Return the description that the family of the config's `model_type` reads from it."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    families = {model_type: module for module in modules for model_type in module.ARCHITECTURES}
    if (model_type := config.require("model_type", str)) not in families:
        implemented = ", ".join(sorted(families))
        if ENCODERS.fullmatch(model_type) or config.get("is_encoder_decoder", False):
            kind = "an encoder, which generates no text" if ENCODERS.fullmatch(model_type) else "an encoder-decoder"
            raise ModelError(
                f"This {model_type} model is {kind}. Precast compiles decoders ({implemented}): "
                "choose one of those, or run this model with ONNX Runtime or transformers."
            )
        raise config.unsupported("model_type", f"the architectures implemented are {implemented}")
    family = families[model_type]
    expected = family.ARCHITECTURES[model_type]
    named = {str(name).lower() for name in config.optional("architectures", list) or [expected]}
    if not named.intersection(name.lower() for name in family.ARCHITECTURES.values()):
        raise config.unsupported("architectures", f"only {expected} generates text")
    decoder: Description = replace(family.describe(config), scheme=read_scheme(config))
    config.refuse_unimplemented()
    return decoder
