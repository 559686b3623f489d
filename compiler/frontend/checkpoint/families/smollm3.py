"""SmolLM3: Llama with no RoPE in every fourth layer."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder, read_window
from precast.compiler.frontend.checkpoint.families import llama

ARCHITECTURES = {"smollm3": "SmolLM3ForCausalLM"}


def describe(config: Config) -> Decoder:
    config.assume(num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True)
    decoder = llama.describe(config)
    layers = range(decoder.num_layers)
    interval = config.get("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for each layer that does have RoPE.
    rotates = config.get("no_rope_layers", [(layer + 1) % interval > 0 for layer in layers])
    if len(rotates) < len(layers) or any(flag not in (0, 1) for flag in rotates):
        raise config.unsupported("no_rope_layers", f"each of the {len(layers)} layers should have a 0 or a 1")
    unrotated = {layer for layer in layers if not rotates[layer]}
    slides = config.get("use_sliding_window", False)
    window = read_window(config, lambda layer: slides and layer in unrotated)
    return decoder.with_attention(unrotated, rope=None).with_window(window)
