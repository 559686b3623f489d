"""Checkpoints that are already quantized. Each module here reads one scheme into `Weight`s."""

from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.quantized import awq, compressed_tensors, fp8, gptq, microscaling, modelopt
from precast.compiler.frontend.checkpoint.quantized.scheme import Scheme

SCHEMES = {
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "gptq": gptq,
    "modelopt": modelopt,
    "mxfp4": microscaling,
}


def read_scheme(config: Config) -> Scheme:
    """Return the reader for the scheme in `quantization_config`."""
    if not (fields := config.optional("quantization_config", dict)):
        return modelopt.read_nvfp4  # ModelOpt's earlier exports say nothing in config.json, but their tensors do
    settings = Config(fields, "config.json's quantization_config")
    if (method := settings.require("quant_method", str)) not in SCHEMES:
        raise settings.unsupported("quant_method", f"the schemes implemented are {', '.join(SCHEMES)}")
    scheme: Scheme = SCHEMES[method].describe(settings)
    return scheme
