"""DeepSeek-V3: latent attention, and experts that are routed by sigmoids and by groups, beside a shared one."""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from precast.compiler.frontend.checkpoint.attention import Attention
from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, read_decoder
from precast.compiler.frontend.checkpoint.latent_attention import LatentAttention
from precast.compiler.frontend.checkpoint.mlp import Mlp
from precast.compiler.frontend.checkpoint.moe import MoE, read_moe
from precast.compiler.frontend.checkpoint.rope import rope_settings
from precast.compiler.frontend.checkpoint.router import SigmoidScores
from precast.quantize.formats import GROUP

ARCHITECTURES = {"deepseek_v3": "DeepseekV3ForCausalLM"}
FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
"""Fields that transformers takes for granted, and that DeepSeek's own code reads."""


def describe(config: Config) -> Decoder:
    config.assume(max_position_embeddings=4096, q_lora_rank=1536, qk_nope_head_dim=128, v_head_dim=128)
    config.assume(n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048, routed_scaling_factor=2.5)
    config.assume(n_group=8, topk_group=4)
    dense_layers = min(config.count("first_k_dense_replace", 3), config.require("num_hidden_layers", int))
    return read_latent_decoder(config, frozenset(range(dense_layers)))


@dataclass(frozen=True, kw_only=True)
class _DecoderWithDraftLayers(Decoder):
    """A decoder whose checkpoint may go on with layers for multi-token prediction, which its logits do not use."""

    draft_layers: int

    def export(self, checkpoint: Checkpoint) -> ir.Model:
        for layer in range(self.num_layers, self.num_layers + self.draft_layers):
            checkpoint.skip(f"model.layers.{layer}")
        return super().export(checkpoint)


def read_latent_decoder(config: Config, dense_layers: frozenset[int]) -> Decoder:
    """Read a config of this shape, once its family has set its own defaults."""
    config.assume(qk_rope_head_dim=64, kv_lora_rank=512, norm_topk_prob=True, rope_interleave=True)
    if (rope_dim := config.require("qk_rope_head_dim", int)) != config.get("head_dim", rope_dim):
        raise config.unsupported("head_dim", "it should equal qk_rope_head_dim")
    config.alias(head_dim="qk_rope_head_dim", num_experts="n_routed_experts")
    config.ignore("qk_head_dim", "ep_size", "aux_loss_alpha", "seq_aux")  # derived, or only for training
    decoder = read_decoder(config)
    attention = _read_attention(config, decoder.blocks(Attention)[0])
    decoder = decoder.with_layers(mixer=attention).with_moe(replace(_read_experts(config), dense_layers=dense_layers))
    draft_layers = config.count("num_nextn_predict_layers", config.count("num_mtp_layers", 1))
    return _DecoderWithDraftLayers(**vars(decoder), draft_layers=min(draft_layers, decoder.num_layers))


def _read_attention(config: Config, plain: Attention) -> LatentAttention:
    if plain.num_kv_heads != plain.num_heads:
        raise config.unsupported("num_key_value_heads", "latent attention has one for each attention head")
    for name in ("kv_lora_rank", "v_head_dim"):
        if config.require(name, int) % GROUP:
            raise config.unsupported(name, f"it should be a multiple of {GROUP}")
    nope_dim = config.require("qk_nope_head_dim", int)
    assert plain.rope is not None
    return LatentAttention(
        num_heads=plain.num_heads,
        q_lora_rank=config.optional("q_lora_rank", int),
        kv_lora_rank=config.require("kv_lora_rank", int),
        qk_nope_head_dim=nope_dim,
        v_head_dim=config.require("v_head_dim", int),
        rope=plain.rope,
        rope_interleave=config.get("rope_interleave", False),
        scale=(nope_dim + plain.head_dim) ** -0.5 * _read_mscale(config) ** 2,
        bias=config.get("attention_bias", False),
    )


def _read_mscale(config: Config) -> float:
    """Return YaRN's factor on whole queries and keys, besides the one on their rotated features."""
    settings = rope_settings(config)
    settings.unset_zeros("mscale_all_dim")
    if (mscale := settings.optional("mscale_all_dim", float)) is None:  # any type but YaRN has refused it
        return 1.0
    return 1 + 0.1 * mscale * math.log(max(settings.require("factor", float), 1))


def _read_experts(config: Config) -> MoE:
    for name, only in FIXED.items():
        if config.get(name, only) != only:
            raise config.unsupported(name, f"only {only} is implemented")
    if config.get("moe_layer_freq", 1) != 1:
        raise config.unsupported("moe_layer_freq", "only 1 is implemented")
    moe = read_moe(config, config.require("moe_intermediate_size", int))
    groups = config.get("n_group", 1)
    top_groups = config.get("topk_group", 1)
    if moe.num_experts % groups or moe.num_experts < 2 * groups:
        raise config.unsupported("n_group", f"the {moe.num_experts} experts should make equal groups of two or more")
    if top_groups > groups or top_groups * moe.num_experts // groups < moe.top_k:
        raise config.unsupported("topk_group", f"that many of the {groups} groups should hold {moe.top_k} experts")
    shared_size = config.count("n_shared_experts", 1) * moe.intermediate_size
    return replace(
        moe,
        norm_topk_prob=config.get("norm_topk_prob", False),
        sigmoid=SigmoidScores(selection_bias="gate.e_score_correction_bias", groups=groups, top_groups=top_groups),
        routed_scale=config.require("routed_scaling_factor", float),
        shared_expert=Mlp(intermediate_size=shared_size, module="mlp.shared_experts") if shared_size else None,
        module="mlp",
        matrices=("gate_proj", "up_proj", "down_proj"),
    )
