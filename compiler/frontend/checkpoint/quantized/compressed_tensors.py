"""The compressed-tensors format of llm-compressor: 4-bit and 8-bit integers, packed or not, FP8 and NVFP4.

The config says which modules each group of settings is for by patterns, which are untrusted, so each module takes the
settings that fit the tensors it has.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.checkpoint.checkpoint import WORDS, Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized import nvfp4
from precast.compiler.frontend.checkpoint.quantized.fp8 import E4M3, read_block
from precast.compiler.frontend.checkpoint.quantized.scheme import Scheme, count_words
from precast.compiler.graph.foreign_weights import asymmetric_bytes, integer_weight, unpack_fields
from precast.quantize.formats import format_of
from precast.quantize.weight import Weight
from precast.runtime.errors import ModelError

LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
CODE_TYPES = (("int", 4), ("int", 8), ("float", 8))
BYTES = (ir.DataType.INT8,)


@dataclass(frozen=True)
class _Group:
    """The settings for the `weights` of one of `config_groups`."""

    is_float: bool
    bits: int
    symmetric: bool
    block: tuple[int | None, int | None]  # the outputs and inputs that share a scale; None is all

    def block_of(self, outputs: int, inputs: int) -> tuple[int, int]:
        return self.block[0] or outputs, self.block[1] or inputs

    def fits(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> bool:
        """Whether the module's tensors have the types and sizes that these settings imply."""
        rows, columns = self.block_of(outputs, inputs)
        if (packed := f"{module}.weight_packed") in checkpoint:
            fits = not self.is_float and checkpoint.size(packed) == outputs * count_words(inputs, self.bits)
        else:
            fits = self.is_float == (checkpoint.dtype(f"{module}.weight") in E4M3)
        blocks = math.ceil(outputs / rows) * math.ceil(inputs / columns)
        return fits and checkpoint.size(f"{module}.weight_scale") == blocks


def describe(settings: Config) -> Scheme:
    """Check the settings, and return the reader of a module's weight."""
    if settings.require("format", str) not in LAYOUTS:
        raise settings.unsupported("format", f"the formats implemented are {', '.join(LAYOUTS)}")
    if settings.get("transform_config", {}):
        raise settings.unsupported("transform_config")
    if settings.get("sparsity_config", {}).get("format", "dense") != "dense":
        raise settings.unsupported("sparsity_config")
    named = settings.require("config_groups", dict)
    listed = Config(named, "config.json's config_groups")
    found = [Config(listed.require(name, dict), f"config.json's {name}").optional("weights", dict) for name in named]
    described = [Config(x, "config.json's quantization_config") for x in found if x]
    groups = list(dict.fromkeys(_read_group(weights) for weights in described if not _is_nvfp4(weights)))

    def read(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Weight | None:
        if f"{module}.weight_scale" not in checkpoint:
            return None
        if f"{module}.weight_global_scale" in checkpoint:
            names = "weight_packed", "weight_global_scale"
            return nvfp4.take_weight(checkpoint, module, (outputs, inputs), *names, divides=True)
        fitting = [group for group in groups if group.fits(checkpoint, module, outputs, inputs)]
        if len({(group.is_float, group.bits, group.block_of(outputs, inputs)) for group in fitting}) != 1:
            raise ModelError(
                f"{module} fits {len(fitting)} of config.json's config_groups, and should fit one. "
                "Check that config.json is this checkpoint's."
            )
        checkpoint.skip_activation_scales(module)
        return _read_matrix(checkpoint, module, outputs, inputs, max(fitting, key=lambda group: group.symmetric))

    return read


def _is_nvfp4(weights: Config) -> bool:
    kind = weights.get("type", "int"), weights.require("num_bits", int), weights.require("strategy", str)
    return kind == ("float", 4, "tensor_group") and weights.group_size(None) == nvfp4.RUN


def _read_group(weights: Config) -> _Group:
    bits = weights.require("num_bits", int)
    strategy = weights.require("strategy", str)
    kind = weights.get("type", "int")
    if (kind, bits) not in CODE_TYPES:
        raise weights.unsupported("num_bits", "the types implemented are int4, int8, FP8 and NVFP4")
    blocks = {"tensor": (None, None), "channel": (1, None), "group": (1, weights.group_size(None))}
    if not (block := read_block(weights, "block_structure") if strategy == "block" else blocks.get(strategy)):
        raise weights.unsupported("strategy", "the strategies implemented are tensor, channel, group and block")
    return _Group(kind == "float", bits, weights.get("symmetric", True), block)


def _read_matrix(checkpoint: Checkpoint, module: str, outputs: int, inputs: int, group: _Group) -> Weight:
    shape = (outputs, inputs)
    block = group.block_of(outputs, inputs)
    scales = checkpoint.take_blocks(f"{module}.weight_scale", shape, block)
    g_idx = np.arange(inputs) // block[1]
    count = int(g_idx[-1]) + 1
    if (name := f"{module}.weight_g_idx") in checkpoint:
        listed = checkpoint.take(name, (inputs,), WORDS).read()
        g_idx = g_idx if (listed == -1).all() else listed  # -1 is the library's value for never set
    if (name := f"{module}.weight_shape") in checkpoint:
        checkpoint.take(name, (2,), (*WORDS, ir.DataType.INT64))
    packed = f"{module}.weight_packed" in checkpoint
    if packed:
        tensor = checkpoint.take(f"{module}.weight_packed", (outputs, count_words(inputs, group.bits)), WORDS)
    else:
        tensor = checkpoint.take(f"{module}.weight", shape, E4M3 if group.is_float else BYTES)
    middle = 1 << (group.bits - 1)  # packing adds this to the signed values

    def unsigned(values: NDArray[Any]) -> NDArray[np.uint8]:
        if values.min() < -middle or values.max() >= middle:
            raise ModelError(f"{module} has values beyond {group.bits} bits. Check that config.json is its own.")
        return (values.astype(np.int16) + middle).astype(np.uint8)

    def codes() -> NDArray[np.uint8]:
        return unpack_fields(tensor.read(), group.bits)[:, :inputs] if packed else unsigned(tensor.read())

    def zeros() -> NDArray[np.uint8]:
        name = f"{module}.weight_zero_point"
        if group.symmetric and name not in checkpoint:
            return np.full((outputs, count), middle, np.uint8)
        if checkpoint.dtype(name) in WORDS:
            words = checkpoint.take(name, (count_words(outputs, group.bits), count), WORDS).read()
            return unpack_fields(words.T, group.bits).T[:outputs]
        return unsigned(checkpoint.take_blocks(name, shape, block, (*BYTES, *E4M3))().astype(np.float32))

    is_symmetric = (zeros() == middle).all()  # reading them now also checks their tensor, and marks it as used
    if packed or group.bits < 8:
        return integer_weight(group.bits, shape, codes, scales, zeros, g_idx)
    if not is_symmetric:
        raise asymmetric_bytes(module)
    return Weight(format_of(tensor.dtype), shape, tensor.read, scales, None, g_idx)
