"""GLM-4.7-Flash: DeepSeek-V3's blocks, with a list that says which layers have experts."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.families.deepseek_v3 import read_latent_decoder

ARCHITECTURES = {"glm4_moe_lite": "Glm4MoeLiteForCausalLM"}
MLP_TYPES = DENSE, SPARSE = "dense", "sparse"


def describe(config: Config) -> Decoder:
    config.assume(max_position_embeddings=202752, q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256)
    config.assume(n_routed_experts=64, num_experts_per_tok=4, moe_intermediate_size=1536, routed_scaling_factor=1.8)
    config.assume(rms_norm_eps=1e-5)
    layers = config.require("num_hidden_layers", int)
    kinds = config.get("mlp_layer_types", [DENSE] + [SPARSE] * (layers - 1))
    if len(kinds) != layers or any(kind not in MLP_TYPES for kind in kinds):
        raise config.unsupported("mlp_layer_types", f"each of the {layers} layers should be {DENSE} or {SPARSE}")
    config.ignore("first_k_dense_replace")  # transformers goes by the list, and the tensors must agree with it
    return read_latent_decoder(config, frozenset(i for i, kind in enumerate(kinds) if kind == DENSE))
