"""The text part of Mistral Small 3.1 and of Ministral 3, which also take images."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import TEXT_PART, Decoder
from precast.compiler.frontend.checkpoint.families import ministral3, mistral

ARCHITECTURES = {"mistral3": "Mistral3ForConditionalGeneration"}

TEXT_FAMILIES = {"mistral": mistral.describe, "ministral3": ministral3.describe}


def describe(config: Config) -> Decoder:
    config.ignore("vision_config", "vision_feature_layer", "spatial_merge_size")
    config.ignore("projector_hidden_act", "multimodal_projector_bias")
    text = config.section("text_config")
    if (model_type := text.get("model_type", "mistral")) not in TEXT_FAMILIES:
        raise text.unsupported("model_type", f"the text parts implemented are {', '.join(TEXT_FAMILIES)}")
    decoder = TEXT_FAMILIES[model_type](text)
    tied = config.get("tie_word_embeddings", True) or decoder.tie_word_embeddings  # a head that is stored still wins
    return replace(decoder, text_part=TEXT_PART, tie_word_embeddings=tied)
