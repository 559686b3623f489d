"""Checkpoints from NVIDIA's ModelOpt: NVFP4, and the FP8 that it may be mixed with."""

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized import fp8, nvfp4
from precast.compiler.frontend.checkpoint.quantized.scheme import Scheme
from precast.quantize.weight import Weight

ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "MIXED_PRECISION")


def describe(settings: Config) -> Scheme:
    """Check the settings, and return the reader of a module's weight."""
    if settings.require("quant_algo", str) not in ALGORITHMS:
        raise settings.unsupported("quant_algo", f"the algorithms implemented are {', '.join(ALGORITHMS)}")
    read_fp8 = fp8.describe(settings)
    return lambda *module: read_nvfp4(*module) or read_fp8(*module)


def read_nvfp4(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Weight | None:
    """Return a module's weight if its tensors are NVFP4's. This is a `Scheme`."""
    if f"{module}.weight_scale_2" not in checkpoint:
        return None
    return nvfp4.take_weight(checkpoint, module, (outputs, inputs), "weight", "weight_scale_2", divides=False)
