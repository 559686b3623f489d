"""LFM2 and LFM2.5: a gated short convolution in most layers, and attention in the rest."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.attention import AttentionNames
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import FULL, Decoder, read_decoder
from precast.compiler.frontend.checkpoint.layer import Norms
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.recurrent import ShortConv, read_recurrent_layers, read_taps

ARCHITECTURES = {"lfm2": "Lfm2ForCausalLM"}

CONV = "conv"
NAMES = AttentionNames(output="out_proj", q_norm="q_layernorm", k_norm="k_layernorm")
LEFT_FROM_TRAINING = (
    *("block_dim", "block_mlp_init_scale", "block_norm_eps", "block_out_init_scale", "block_use_xavier_init"),
    *("conv_dim", "conv_dim_out", "conv_use_xavier_init", "num_heads"),
)
"""Published configs have these fields, which transformers does not read."""


def describe(config: Config) -> Decoder:
    config.alias(intermediate_size="block_ff_dim")
    decoder = read_hybrid(config)
    return decoder.with_blocks(Mlp, intermediate_size=_adjusted(config, decoder.intermediate_size))


def read_hybrid(config: Config) -> Decoder:
    """Read what the dense model and the mixture of experts share."""
    config.assume(num_key_value_heads=8, max_position_embeddings=128000, rope_theta=1e6)
    config.assume(norm_eps=1e-5, tie_word_embeddings=True)
    config.alias(rms_norm_eps="norm_eps", tie_word_embeddings="tie_embedding")
    config.ignore(*LEFT_FROM_TRAINING)
    for field in ("block_use_swiglu", "use_pos_enc"):
        if not config.get(field, True):
            raise config.unsupported(field)
    decoder = replace(read_decoder(config), final_norm="model.embedding_norm", activation="silu")
    listed = config.optional("full_attn_idxs", list)
    if (recurrent := read_recurrent_layers(config, (CONV,), (FULL,))) is None:
        recurrent = frozenset(layer for layer in range(decoder.num_layers) if not (listed is None or layer in listed))
    mixer = ShortConv(taps=read_taps(config, "conv_L_cache", 3), bias=config.get("conv_bias", False))
    return (
        decoder.with_layers(mixer_norms=Norms("operator_norm"), feed_forward_norms=Norms("ffn_norm"))
        .with_layers(recurrent, mixer=mixer)
        .with_attention(qk_norm="each_head", names=NAMES)
        .with_blocks(Mlp, module="feed_forward", matrices=("w1", "w3", "w2"))
    )


def _adjusted(config: Config, size: int) -> int:
    """Return the MLP's real size, given the one that the config states."""
    config.assume(block_ffn_dim_multiplier=1.0)
    multiplier = config.optional("block_ffn_dim_multiplier", float)
    multiple = config.get("block_multiple_of", 256)
    if not config.get("block_auto_adjust_ff_dim", True):
        return size
    size = 2 * size // 3
    if multiplier is None:
        return size
    size = int(multiplier * size)
    return size + -size % multiple
