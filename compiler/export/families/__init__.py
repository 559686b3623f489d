"""Model families. Each module here has `ARCHITECTURES`, from model type to class name, and `describe(config)`."""

import importlib
import pkgutil
from dataclasses import replace

from precast.compiler.export.config import Config
from precast.compiler.export.decoder import Decoder
from precast.compiler.export.quantized import read_scheme
from precast.compiler.files import ModelFolder


def describe_checkpoint(folder: ModelFolder) -> tuple[Decoder, list[str]]:
    """What `config.json` describes, and the fields in it that mean nothing to Precast."""
    config = Config(folder.read_json("config.json"))
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    families = {model_type: module for module in modules for model_type in module.ARCHITECTURES}
    if (model_type := config.require("model_type", str)) not in families:
        raise config.unsupported("model_type", f"the architectures implemented are {', '.join(sorted(families))}")
    family = families[model_type]
    expected = family.ARCHITECTURES[model_type]
    if expected.lower() not in [str(name).lower() for name in config.get("architectures", [expected])]:
        raise config.unsupported("architectures", f"only {expected} generates text")
    decoder: Decoder = replace(family.describe(config), scheme=read_scheme(config))
    config.refuse_unimplemented()
    return decoder, config.unread()
