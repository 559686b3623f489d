"""gpt-oss as llama.cpp's converter writes it."""

import re

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.gguf.fields import (
    Architecture,
    Fields,
    Tensors,
    bias_fields,
    decoder_fields,
    expert_fields,
    window_fields,
)


def _describe(settings: Config, tensors: Tensors) -> Fields:
    fields = decoder_fields(settings, "gpt_oss") | bias_fields(tensors) | expert_fields(settings, tensors)
    for name in list(tensors):
        renamed = re.sub(r"\w+_exps\.bias$", r"experts.\g<0>", name.replace("attn_sinks.weight", "self_attn.sinks"))
        tensors[renamed] = tensors.pop(name)
    # A file cannot say that YaRN's range is not truncated, which is how these models were trained.
    scaling = fields["rope_scaling"] or {"rope_type": "default"}
    untruncated = {"truncate": False} if scaling["rope_type"] == "yarn" else {}
    return fields | {
        **window_fields(settings),
        "intermediate_size": settings.require("expert_feed_forward_length", int),
        "rope_scaling": scaling | untruncated,
    }


GPT_OSS = Architecture(_describe, {"post_attention_norm": "post_attention_layernorm"})
