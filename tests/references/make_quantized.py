"""Quantize a tiny random model with each format's own library, and save its tensors and the values they stand for.

Run it in an environment of its own, with torch==2.13.0, transformers 5.27, compressed-tensors 0.21,
nvidia-modelopt 0.49, and autoawq 0.2.9 and auto-gptq 0.7.1 installed with --no-deps. Those two no longer import under
this transformers, so their packing modules are loaded alone. Scales are plain minimum and maximum ones: the layout is
what is under test. Given names from `FIXTURES`, it makes only those.
"""

import importlib
import importlib.util
import json
import sys
import tempfile
import types
import zlib
from pathlib import Path

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import tiny

CONFIG = {**tiny.LLAMA, **tiny.EVEN}
FOLDER = Path(__file__).with_name("quantized")


def load_alone(name):
    parts = name.split(".")
    root = Path(importlib.util.find_spec(parts[0]).origin).parent if parts[0] not in sys.modules else None
    root = root or Path(sys.modules[parts[0]].__path__[0])
    for i in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:i]), types.ModuleType(".".join(parts[:i])))
        package.__path__ = [str(root.joinpath(*parts[1:i]))]
    return importlib.import_module(name)


def model(dtype=torch.float32):
    made = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
    made.load_state_dict({name: torch.from_numpy(array) for name, array in tiny.tensors(CONFIG).items()})
    return made.to(dtype)


def linears(made):
    return {name: module for name, module in made.named_modules() if name.endswith("_proj")}


def grid(weight, groups, bits, symmetric):
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([f(x, dim=1) for x in members], dim=1) for f in (torch.amin, torch.amax))
    if symmetric:
        low = -(high := torch.maximum(-low, high))
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else torch.round(-low / scales)
    codes = (torch.round(weight / scales[:, groups]) + zeros[:, groups]).clamp(0, 2**bits - 1)
    return (codes - zeros[:, groups]) * scales[:, groups], scales, zeros


def awq():
    gemm, tensors, values = load_alone("awq.modules.linear.gemm"), {}, {}
    for name, linear in linears(model()).items():
        linear.weight.data, scales, zeros = grid(linear.weight, torch.arange(linear.in_features) // 64, 4, False)
        packed = gemm.WQLinear_GEMM.from_linear(linear, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        values[name] = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 64).T
        tensors |= packed.state_dict(prefix=f"{name}.")
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
    return tensors, values, config


def gptq(bits, group_size, act_order, symmetric):
    kind, tensors, values = load_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear, {}, {}
    for name, linear in linears(model()).items():
        inputs = linear.in_features
        groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
        if act_order:  # siblings see the same activations, and so get the same order
            seed = zlib.crc32(name.encode()) if name.endswith(("o_proj", "down_proj")) else len(name.split(".")[-2])
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
        linear.weight.data, scales, zeros = grid(linear.weight, groups, bits, symmetric)
        packed = kind(bits, group_size, inputs, linear.out_features, False)
        packed.pack(linear, scales, zeros, groups.int())
        values[name] = packed(torch.eye(inputs)).T
        tensors |= packed.half().state_dict(prefix=f"{name}.")
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": act_order, "sym": symmetric}
    return tensors, values, config


def compressed(dtype, activations=None, **weights):
    made, values = model(dtype), {}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    apply_quantization_config(made, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for name, linear in linears(made).items():
        args, shape = linear.quantization_scheme.weights, linear.weight_scale.shape
        members = linear.weight.reshape(*shape, -1)
        whole = None
        if hasattr(linear, "weight_global_scale"):
            whole = linear.weight_global_scale.data = generate_gparam(members.min(), members.max())
            linear.input_global_scale.data.fill_(1)
        scales, zeros = calculate_qparams(members.amin(-1), members.amax(-1), args, whole)
        linear.weight_scale.data = scales.to(dtype)
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.data = zeros
        if hasattr(linear, "input_scale"):
            linear.input_scale.data.fill_(1)
        linear.weight.data = fake_quantize(linear.weight, linear.weight_scale, zeros, args, global_scale=whole)
        values[name] = fake_quantize(
            linear.weight.float(), linear.weight_scale.float(), zeros, args, global_scale=whole
        )
    compressor = ModelCompressor.from_pretrained_model(made)
    compressor.compress_model(made)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "config.json").write_text("{}")
        compressor.update_config(folder)
        config = json.loads(path.read_text())["quantization_config"]
    return {name: tensor for name, tensor in made.state_dict().items() if "_proj." in name}, values, config


def fp8():
    config, tensors, values = transformers.FineGrainedFP8Config(weight_block_size=(32, 64)), {}, {}
    quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    for name, linear in linears(model()).items():
        tensors |= quantizer._quantize_one(f"{name}.weight", linear.weight)
        scales = tensors[f"{name}.weight_scale_inv"].repeat_interleave(32, 0).repeat_interleave(64, 1)
        values[name] = tensors[f"{name}.weight"].float() * scales
    return tensors, values, json.loads(config.to_json_string())


def modelopt(algorithm):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    tensors, values = {}, {}
    for name, linear in linears(model()).items():
        if algorithm == "NVFP4":
            packed, scales, whole = NVFP4QTensor.quantize(linear.weight.data, 16)
            values[name] = packed.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16})
            tensors[f"{name}.weight_scale_2"] = whole
        else:
            packed, scales = FP8QTensor.quantize(linear.weight.data)
            values[name] = packed.dequantize(scale=scales)
        parts = {"weight": packed._quantized_data, "weight_scale": scales, "input_scale": torch.tensor(1.0)}
        parts |= {f"{name[-6]}_scale": torch.tensor(1.0)} if name.endswith((".k_proj", ".v_proj")) else {}
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    return tensors, values, convert_hf_quant_config_format({"quantization": settings})


NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
STATIC_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
FIXTURES = {
    "awq": awq,
    "gptq-act-order": lambda: gptq(4, 32, True, False),
    "gptq-int8": lambda: gptq(8, -1, False, True),
    "compressed-int4": lambda: compressed(torch.bfloat16, num_bits=4, strategy="group", group_size=64),
    "compressed-int4-zeros": lambda: compressed(
        torch.half, num_bits=4, strategy="group", group_size=32, symmetric=False
    ),
    "compressed-int8": lambda: compressed(torch.float32, num_bits=8, strategy="channel"),
    "compressed-fp8": lambda: compressed(torch.float32, STATIC_FP8, **STATIC_FP8),
    "fp8-blocks": fp8,
    "compressed-nvfp4": lambda: compressed(
        torch.float32, {**NVFP4, "dynamic": "local"}, **NVFP4, scale_dtype=torch.float8_e4m3fn
    ),
    "modelopt-nvfp4": lambda: modelopt("NVFP4"),
    "modelopt-fp8": lambda: modelopt("FP8"),
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    torch.set_grad_enabled(False)
    for fixture in sys.argv[1:] or FIXTURES:
        tensors, values, config = FIXTURES[fixture]()
        # A matrix's product with a fixed vector stands in for it, at a sixtieth of the size.
        for name, value in values.items():
            probe = torch.from_numpy(tiny.random_tensor("probe", value.shape[1:]))
            tensors[f"expected.{name}"] = value.double() @ probe.double()
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(contiguous, FOLDER / f"{fixture}.safetensors", {"quantization_config": json.dumps(config)})
