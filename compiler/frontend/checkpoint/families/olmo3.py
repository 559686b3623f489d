"""Olmo 3: norms after each block and none before, and a window with a RoPE of its own in three layers of four."""

from functools import partial

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import (
    FULL,
    SLIDING,
    Decoder,
    read_decoder,
    read_window,
    rope_settings_of,
)
from precast.compiler.frontend.checkpoint.layer import Norms
from precast.compiler.frontend.checkpoint.rope import Rope, rope_from

ARCHITECTURES = {"olmo3": "Olmo3ForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(rms_norm_eps=1e-5, sliding_window=4096)
    decoder = read_decoder(config, partial(_read_rope, FULL)).with_attention_bias(config)
    decoder = decoder.with_attention(qk_norm="all_heads").with_layers(
        mixer_norms=Norms(None, "post_attention_layernorm"),
        feed_forward_norms=Norms(None, "post_feedforward_layernorm"),
    )
    window = read_window(config, lambda layer: (layer + 1) % 4 > 0)
    return decoder.with_window_rope(window, config, partial(_read_rope, SLIDING))


def _read_rope(kind: str, config: Config, head_dim: int, context: int) -> Rope:
    return rope_from(rope_settings_of(kind, config, config.get("rope_theta", 5e5)), head_dim, context)
