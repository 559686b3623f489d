"""Recognize a model that is no language model, from its list of files and its config."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from precast.compiler.source.folder import ModelFolder
from precast.runtime.errors import ModelError

PIPELINE_INDEXES = ("model_index.json", "modular_model_index.json")
KINDS_BY_CLASS = {
    r"\w+For(Image|Video|ZeroShotImage)Classification\w*": "an image classifier",
    r"\w+For(\w*ObjectDetection|\w+Segmentation|DepthEstimation|MaskedImageModeling)": "a vision model",
    r"\w+For(CTC|RNNT|TDT|SpeechToText|TextToSpeech|AudioClassification|XVector)|Whisper\w+": "a speech or audio model",
    r"(CLIP|Siglip2?)Model": "a model that matches images with text",
}
KINDS_BY_FIELD = {
    "_diffusers_version": "part of a diffusion model",
    "pretrained_cfg": "a vision model",  # timm's
    "num_mel_bins": "a speech or audio model",
    "conv_stride": "a speech or audio model",
    "num_channels": "a vision model",
}


def require_language_model(name: str, folder: ModelFolder, files: Collection[str]) -> None:
    """Refuse a model that plainly is no language model. `folder` needs only its config.json, if `files` has one."""
    if folder.has("config.json"):
        kind = _kind_of(folder.read_json("config.json"))
    else:
        kind = "a diffusion pipeline" if any(index in files for index in PIPELINE_INDEXES) else None
    if kind:
        raise ModelError(f"{name} is {kind}, not a language model. Choose a model that generates text.")


def _kind_of(config: Mapping[str, Any]) -> str | None:
    classes = [str(name) for name in listed] if isinstance(listed := config.get("architectures"), list) else []
    for pattern, kind in KINDS_BY_CLASS.items():
        if any(re.fullmatch(pattern, name) for name in classes):
            return kind
    # A language model that also takes images or audio has their fields in a section, or else has a vocabulary too.
    if "text_config" in config or ("vocab_size" in config and config.get("model_type") != "whisper"):
        return None
    return next((kind for field, kind in KINDS_BY_FIELD.items() if field in config), None)
