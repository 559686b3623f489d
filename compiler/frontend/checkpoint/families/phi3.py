"""Phi-3, Phi-3.5 and Phi-4: fused projections, and a RoPE that may rotate only part of each head."""

from precast.compiler.frontend.checkpoint.attention import AttentionNames
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, read_decoder, read_window
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.rope import Rope, partial_rope, rope_settings

ARCHITECTURES = {"phi3": "Phi3ForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
    config.ignore("attention_bias", "mlp_bias", "lm_head_bias", "interpolate_factor", "full_attn_mod")
    decoder = read_decoder(config, _read_rope).with_window(read_window(config))
    return decoder.with_attention(names=AttentionNames(fused="qkv_proj")).with_blocks(Mlp, fused="gate_up_proj")


def _read_rope(config: Config, head_dim: int, context: int) -> Rope:
    earlier_names = {"su": "longrope", "yarn": "longrope"}
    return partial_rope(config, rope_settings(config), head_dim, context, earlier_names)
