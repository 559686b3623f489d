"""The text part of Qwen3.5 with a mixture of experts in every layer."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.families import qwen3_5, qwen3_next

ARCHITECTURES = {"qwen3_5_moe_text": "Qwen3_5MoeForCausalLM", "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}


def describe(config: Config) -> Decoder:
    return qwen3_5.text_part(config, _describe_text)


def _describe_text(config: Config) -> Decoder:
    config.assume(num_key_value_heads=2, vocab_size=248320, num_experts_per_tok=8)
    config.ignore("norm_topk_prob")  # transformers always normalizes
    moe = qwen3_next.read_experts(config)
    config.assume(intermediate_size=moe.intermediate_size)
    return qwen3_next.read_hybrid(config).with_moe(moe)
