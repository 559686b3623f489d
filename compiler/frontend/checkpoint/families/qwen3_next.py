"""Qwen3-Next: Gated DeltaNet in most layers, gated attention in the rest, and experts beside a shared one."""

from dataclasses import replace

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import FULL, Decoder, ignore_window, read_decoder
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.moe import MoE, read_moe
from precast.compiler.frontend.checkpoint.recurrent import LINEAR, GatedDeltaNet, read_recurrent_layers, read_taps
from precast.compiler.frontend.checkpoint.rope import Rope, partial_rope, rope_settings

ARCHITECTURES = {"qwen3_next": "Qwen3NextForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(num_key_value_heads=2, num_experts_per_tok=10)
    decoder = read_hybrid(config).with_blocks(GatedDeltaNet, fused_qkvz=True, fused_ba=True)
    step = config.get("decoder_sparse_step", 1)
    listed = config.optional("mlp_only_layers", list) or []
    dense = frozenset(layer for layer in range(decoder.num_layers) if layer in listed or (layer + 1) % step)
    moe = replace(read_experts(config), norm_topk_prob=config.get("norm_topk_prob", True), dense_layers=dense)
    return decoder.with_moe(moe)


def read_hybrid(config: Config) -> Decoder:
    """Read the mixers and the norms, which Qwen3.5 shares. The head that predicts further tokens is left out."""
    config.assume(head_dim=256, max_position_embeddings=32768, partial_rotary_factor=0.25)
    config.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype")
    ignore_window(config)
    if not config.get("attn_output_gate", True):
        raise config.unsupported("attn_output_gate")
    if config.get("output_gate_type", "silu") not in ("silu", "swish"):
        raise config.unsupported("output_gate_type", "only silu is implemented")
    decoder = read_decoder(config, _read_rope).with_attention_bias(config)
    decoder = replace(decoder.with_attention(qk_norm="each_head", output_gate=True), norm_offset=1.0)
    mixer = GatedDeltaNet(
        num_heads=config.get("linear_num_value_heads", 32),
        num_key_heads=config.get("linear_num_key_heads", 16),
        key_dim=config.get("linear_key_head_dim", 128),
        value_dim=config.get("linear_value_head_dim", 128),
        taps=read_taps(config, "linear_conv_kernel_dim", 4),
    )
    if mixer.num_heads % mixer.num_key_heads:
        raise config.unsupported("linear_num_key_heads", f"it must divide the {mixer.num_heads} value heads")
    interval = config.get("full_attention_interval", 4)
    if (recurrent := read_recurrent_layers(config, (LINEAR,), (FULL,))) is None:
        recurrent = frozenset(layer for layer in range(decoder.num_layers) if (layer + 1) % interval)
    return decoder.with_layers(recurrent, mixer=mixer)


def read_experts(config: Config) -> MoE:
    """Read the routed experts and the gated shared one, which Qwen3.5 shares."""
    shared_size = config.get("shared_expert_intermediate_size", 512)
    return replace(
        read_moe(config, config.get("moe_intermediate_size", 512)),
        shared_expert=Mlp(intermediate_size=shared_size, module="mlp.shared_expert"),
        shared_gate="shared_expert_gate",
        module="mlp",
        matrices=("gate_proj", "up_proj", "down_proj"),
    )


def _read_rope(config: Config, head_dim: int, context: int) -> Rope:
    settings = rope_settings(config)
    settings.ignore("mrope_section", "mrope_interleaved")  # text has the same position on all three of RoPE's axes
    return partial_rope(config, settings, head_dim, context)
