"""The compressed-tensors format of llm-compressor: packed 4-bit and 8-bit integers, plain int8, and FP8.

The config says which modules each group of settings is for by patterns, which are untrusted, so each module takes the
settings that fit the tensors it has.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.checkpoint import WORDS, Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized.fp8 import E4M3, read_block
from precast.compiler.frontend.checkpoint.quantized.stored import (
    Scheme,
    Stored,
    asymmetric_int8,
    count_words,
    signed,
    unpack_words,
)
from precast.runtime.errors import ModelError

FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
KINDS = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8"}
BYTES = (ir.DataType.INT8,)


@dataclass(frozen=True)
class _Group:
    """The `weights` of one of `config_groups`."""

    format: str
    bits: int
    symmetric: bool
    block: tuple[int | None, int | None]  # the outputs and inputs that share a scale; None is all

    def block_of(self, outputs: int, inputs: int) -> tuple[int, int]:
        return self.block[0] or outputs, self.block[1] or inputs

    def fits(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> bool:
        rows, columns = self.block_of(outputs, inputs)
        if (packed := f"{module}.weight_packed") in checkpoint:
            fits = self.format != "fp8" and checkpoint.size(packed) == outputs * count_words(inputs, self.bits)
        else:
            fits = (self.format == "fp8") == (checkpoint.dtype(f"{module}.weight") in E4M3)
        return fits and checkpoint.size(f"{module}.weight_scale") == -(-outputs // rows) * -(-inputs // columns)


def describe(settings: Config) -> Scheme:
    if settings.require("format", str) not in FORMATS:
        raise settings.unsupported("format", f"the formats implemented are {', '.join(FORMATS)}")
    if settings.get("transform_config", {}):
        raise settings.unsupported("transform_config")
    if settings.get("sparsity_config", {}).get("format", "dense") != "dense":
        raise settings.unsupported("sparsity_config")
    listed = Config(named := settings.require("config_groups", dict), "config.json's config_groups")
    found = [Config(listed.require(name, dict), f"config.json's {name}").optional("weights", dict) for name in named]
    groups = list(dict.fromkeys(_read_group(Config(x, "config.json's quantization_config")) for x in found if x))

    def read(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Stored | None:
        if f"{module}.weight_scale" not in checkpoint:
            return None
        fitting = [group for group in groups if group.fits(checkpoint, module, outputs, inputs)]
        if len({(group.format, group.block_of(outputs, inputs)) for group in fitting}) != 1:
            raise ModelError(
                f"{module} fits {len(fitting)} of config.json's config_groups, and should fit one. "
                "Check that config.json is this checkpoint's."
            )
        checkpoint.skip_activation_scales(module)
        return _read_matrix(checkpoint, module, outputs, inputs, max(fitting, key=lambda group: group.symmetric))

    return read


def _read_group(weights: Config) -> _Group:
    bits, strategy = weights.require("num_bits", int), weights.require("strategy", str)
    if (format := KINDS.get((weights.get("type", "int"), bits))) is None:
        raise weights.unsupported("num_bits", "the types implemented are 4-bit and 8-bit integers and 8-bit floats")
    blocks = {"tensor": (None, None), "channel": (1, None), "group": (1, weights.group_size(None))}
    if not (block := read_block(weights, "block_structure") if strategy == "block" else blocks.get(strategy)):
        raise weights.unsupported("strategy", "the strategies implemented are tensor, channel, group and block")
    return _Group(format, bits, weights.get("symmetric", True), block)


def _read_matrix(checkpoint: Checkpoint, module: str, outputs: int, inputs: int, group: _Group) -> Stored:
    shape, block = (outputs, inputs), group.block_of(outputs, inputs)
    scales, groups = checkpoint.take_blocks(f"{module}.weight_scale", shape, block), np.arange(inputs) // block[1]
    count = int(groups[-1]) + 1
    if (name := f"{module}.weight_g_idx") in checkpoint:
        listed = checkpoint.take(name, (inputs,), WORDS).read()
        groups = groups if (listed == -1).all() else listed  # -1 is the library's value for never set
    if (name := f"{module}.weight_shape") in checkpoint:
        checkpoint.take(name, (2,), (*WORDS, ir.DataType.INT64))
    packed = f"{module}.weight_packed" in checkpoint
    if packed:
        tensor = checkpoint.take(f"{module}.weight_packed", (outputs, count_words(inputs, group.bits)), WORDS)
    else:
        tensor = checkpoint.take(f"{module}.weight", shape, E4M3 if group.format == "fp8" else BYTES)
    middle = 1 << (group.bits - 1)  # packing adds this to the signed values

    def unsigned(values: NDArray[Any]) -> NDArray[np.uint8]:
        if values.min() < -middle or values.max() >= middle:
            raise ModelError(f"{module} has values beyond {group.bits} bits. Check that config.json is its own.")
        return (values.astype(np.int16) + middle).astype(np.uint8)

    def codes() -> NDArray[np.uint8]:
        return unpack_words(tensor.read(), group.bits)[:, :inputs] if packed else unsigned(tensor.read())

    def zeros() -> NDArray[np.uint8]:
        name = f"{module}.weight_zero_point"
        if group.symmetric and name not in checkpoint:
            return np.full((outputs, count), middle, np.uint8)
        if checkpoint.dtype(name) in WORDS:
            words = checkpoint.take(name, (count_words(outputs, group.bits), count), WORDS).read()
            return unpack_words(words.T, group.bits).T[:outputs]
        return unsigned(checkpoint.take_blocks(name, shape, block, (*BYTES, *E4M3))().astype(np.float32))

    if (zeros() != middle).any() and group.format != "int4":
        raise asymmetric_int8(module)
    if group.format == "int4":
        return Stored("int4", codes, scales, zeros, groups)
    return Stored(group.format, (lambda: signed(codes())) if packed else tensor.read, scales, None, groups)
