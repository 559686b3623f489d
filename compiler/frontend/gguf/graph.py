"""A GGUF file as a canonical graph, built by the family of its architecture."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.checkpoint.attention import Attention
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.decoder import Decoder
from precast.compiler.frontend.checkpoint.description import Description
from precast.compiler.frontend.checkpoint.families import describe_config
from precast.compiler.frontend.gguf.architectures import ARCHITECTURES, ROPE_DIVISORS, as_checkpoint
from precast.compiler.frontend.gguf.checkpoint import GgufCheckpoint
from precast.compiler.frontend.gguf.experts import rename_experts
from precast.compiler.frontend.gguf.header import read_header
from precast.compiler.frontend.gguf.tensor import EXACT_TYPES, FLOAT_TYPES, GgufTensor
from precast.compiler.progress import Progress
from precast.compiler.source.find import Source
from precast.runtime.errors import ModelError


def read_gguf(source: Source, display: Progress, max_context: int | None) -> ir.Model:
    """Return the file's graph. A matrix stays quantized if a format holds it exactly, and is otherwise float."""
    header = read_header(source.folder)
    config, tensors = as_checkpoint(header)
    divisors = tensors.pop(ROPE_DIVISORS, None)
    checkpoint = GgufCheckpoint(header.path, tensors, display.note)
    try:
        described = replace(describe_config(Config(config)), scheme=checkpoint.read_quantized)
        described = described.for_context(max_context, display.note)
        if divisors:
            described = _slow_rope(described, divisors)
        if isinstance(described, Decoder):  # each family names its experts in its own way
            described = rename_experts(described)
            if adapt := ARCHITECTURES[header.metadata["general.architecture"]].adapt:
                described = adapt(described, tensors)
        model = described.export(checkpoint)
    except ModelError as error:  # the families' remedies are for a config.json, which a user could correct
        cause = str(error).split(". ")[0].replace("config.json", "its metadata")
        raise ModelError(
            f"Cannot read {header.path}: {cause}. Download it again, or compile its checkpoint."
        ) from error
    if others := sorted({x.type.name for x in tensors.values()} - {x.name for x in (*FLOAT_TYPES, *EXACT_TYPES)}):
        display.note(
            f"No format of ours holds {', '.join(others)} exactly, so those weights are unpacked and follow --quant: "
            "in a plan they become int8 by default, and take more room than in the file."
        )
    return model


def _slow_rope(decoder: Description, divisors: GgufTensor) -> Decoder:
    """Divide RoPE's frequencies, in the layers that have no window or else in all."""
    layers = decoder.layers if isinstance(decoder, Decoder) else ()
    rotated = {i: x.mixer for i, x in enumerate(layers) if isinstance(x.mixer, Attention) and x.mixer.rope}
    slowed = {i: attention for i, attention in rotated.items() if not attention.window} or rotated
    rope = next((attention.rope for attention in slowed.values()), None)
    if not (
        isinstance(decoder, Decoder)
        and rope
        and divisors.shape == (len(rope.frequencies),)
        and ((values := divisors.read()) > 0).all()
    ):
        raise ModelError(f"{ROPE_DIVISORS} is not one positive number for each of rope's frequencies")
    frequencies = np.array(rope.frequencies) / values
    return decoder.with_attention(slowed, rope=replace(rope, frequencies=tuple(frequencies.tolist())))
