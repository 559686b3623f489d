"""Checkpoints that each format's own library packed: see tests/references/make_quantized.py."""

import json
from pathlib import Path

import adapters
import emulated
import gpu_steps
import numpy as np
import pytest
import tiny
from harness import plan_logits
from oracles import divergence, onnx_logits

from precast.compiler import compile_model, export_model
from precast.compiler.frontend.checkpoint.checkpoint import read_safetensors
from precast.compiler.frontend.model import read_model
from precast.compiler.lower.program import read_program
from precast.compiler.plan.modules import list_matmuls
from precast.compiler.progress import Progress
from precast.compiler.source.find import find_source
from precast.quantize.constants import read_constant
from precast.runtime import Engine, ModelError, OptionError
from precast.runtime.plan.summary import summarize
from precast.targets import ops

FIXTURES = Path(__file__).parents[3] / "references/quantized"
FORMATS = {
    "awq": "int4-g32",
    "gptq-act-order": "int4-g32",
    "gptq-int8": "int8-g32",
    "compressed-int4": "int4-g32",
    "compressed-int4-zeros": "int4-g32",
    "compressed-int8": "int8-g32",
    "compressed-fp8": "fp8",
    "fp8-blocks": "fp8",
    "compressed-nvfp4": "nvfp4",
    "modelopt-nvfp4": "nvfp4",
    "modelopt-fp8": "fp8",
}
LARGE_ONLY = pytest.mark.skipif(not emulated.LARGE, reason="set PRECAST_LARGE_TESTS=1")
DOWN = "model.layers.0.mlp.down_proj"


def write(folder, fixture, edit=lambda tensors, settings: None):
    """The checkpoint, and each matrix's product with the probe as its library computed it."""
    path = FIXTURES / f"{fixture}.safetensors"
    content = path.read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    settings = json.loads(header["__metadata__"]["quantization_config"])
    tensors = {name: tensor.read() for name, tensor in read_safetensors(path).items()}
    expected = {name[9:]: tensors.pop(name) for name in list(tensors) if name.startswith("expected.")}
    tensors |= {name: x for name, x in tiny.tensors({**tiny.LLAMA, **tiny.EVEN}).items() if "_proj" not in name}
    edit(tensors, settings)
    return tiny.write_checkpoint(folder, {**tiny.EVEN, "quantization_config": settings}, weights=tensors), expected


def read(folder, display=None):
    model = read_model(find_source(folder, None, vet=print, progress=False), None, display)
    return model.graph, model.max_context


def product(matmul):
    """Of the probe with what the nodes around a matmul make of its matrix."""
    matrix = read_constant(matmul.inputs[1], {}).astype(np.float64)
    probe = tiny.random_tensor("probe", matrix.shape[:1])
    if (before := matmul.inputs[0].producer()).op_type == "Gather":
        probe = probe[read_constant(before.inputs[1], {})]
    after = matmul.outputs[0].consumers()[0]
    return probe @ matrix * (read_constant(after.inputs[1], {}) if after.name.endswith(".scaled") else 1)


@pytest.mark.parametrize("fixture", FORMATS)
def test_adapters_join_only_a_product_that_is_not_reordered(fixture, tmp_path):
    model, context = read(write(tmp_path, fixture)[0])
    joined = {x.name for matmul in list_matmuls(model, read_program(model, context)) for x in matmul.modules if x}
    for node in (node for node in model.graph if node.op_type == "MatMul" and node.name != "lm_head"):
        assert (node.name in joined) == (node.inputs[0].producer().op_type != "Gather")


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=LARGE_ONLY)])
def test_an_adapters_product_is_not_scaled_with_the_matrixs(target, request, tmp_path):
    folder, _ = write(tmp_path / "model", "compressed-fp8")
    weights = tiny.tensors({**tiny.LLAMA, **tiny.EVEN})
    factors = {}
    for node in (node for node in read(folder)[0].graph if node.op_type == "MatMul" and node.name != "lm_head"):
        scales = read_constant(node.outputs[0].consumers()[0].inputs[1], {})
        matrix = (read_constant(node.inputs[1], {}) * scales).T
        a = factors[f"{node.name}.lora_A.weight"] = tiny.random_tensor(f"{node.name}.a", (4, matrix.shape[1]))
        b = factors[f"{node.name}.lora_B.weight"] = tiny.random_tensor(f"{node.name}.b", (len(matrix), 4))
        weights[f"{node.name}.weight"] = np.ascontiguousarray(matrix + 1.5 * b @ a, np.float32)
    merged = tiny.write_checkpoint(tmp_path / "merged", tiny.EVEN, weights=weights)
    expected = onnx_logits(export_model(merged, tmp_path / "onnx"), adapters.TOKENS)
    lora = {
        "x": adapters.write_adapter(
            tmp_path / "x", "plain", edit=lambda x: (x.clear(), x.update(factors)), target_modules="all-linear"
        )
    }
    plan = compile_model(folder, tmp_path / "plan", quant="none", evaluate=False)
    if target == "cpu":
        with Engine(plan, lora=lora) as engine:
            logits = engine.logits(adapters.TOKENS, lora="x")
    else:
        plan = emulated.compile_plan(plan, tmp_path / "emulated", self_test=True)
        arguments = gpu_steps.adapted_batch, plan, lora, ["x"], [adapters.TOKENS], None
        ((_, logits),), _ = emulated.on_fake_gpu(request.getfixturevalue("drivers"), "sm_90", *arguments)
    assert divergence(expected, logits[: len(expected)]).max() < 1e-4


@pytest.mark.parametrize("fixture", FORMATS)
def test_every_matrix_keeps_its_values_and_its_width(fixture, tmp_path):
    folder, expected = write(tmp_path, fixture)
    model, context = read(folder, display := Progress(visible=False))
    rounded = any("rounded to float16" in note for note in display.notes)
    assert rounded == (fixture == "fp8-blocks") and len(expected) == 7
    for node in model.graph:
        if node.name in expected:
            assert np.abs(product(node) - expected.pop(node.name)).max() < (2e-3 if rounded else 1e-6)
    matrices = [x.format.name for x in read_program(model, context).constants if isinstance(x, ops.MatrixOperand)]
    assert not expected and matrices[1:-1] == [FORMATS[fixture]] * 7


@pytest.mark.parametrize("fixture", ["gptq-act-order", "compressed-int8"])
def test_a_plan_computes_the_reordering_and_the_output_scales(fixture, tmp_path):
    folder, _ = write(tmp_path / "model", fixture)
    expected = onnx_logits(export_model(folder, tmp_path / "onnx"), tiny.TOKENS)
    plan = compile_model(folder, tmp_path / "plan", quant="none")
    assert divergence(expected, plan_logits(plan, tiny.TOKENS)).mean() < 1e-3
    quality = summarize(plan)["quality"]
    assert quality["reference_is_quantized"] and quality["kld"] < 1e-3
    with pytest.raises(OptionError, match="already quantized"):
        compile_model(folder, tmp_path / "plan", calibrate=True)


def test_the_second_gptq_format_stores_zero_points_as_they_are(tmp_path):
    def convert(tensors, settings):
        settings["checkpoint_format"] = "gptq_v2"
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name] = (tensors[name].view(np.uint32) + 0x11111111).view(np.int32)

    folder, expected = write(tmp_path, "gptq-act-order", convert)
    assert np.abs(product(read(folder)[0].graph.node(DOWN)) - expected[DOWN]).max() < 1e-6


def test_modelopts_nvfp4_is_read_where_the_config_does_not_name_it(tmp_path):
    folder, expected = write(tmp_path, "modelopt-nvfp4", lambda tensors, settings: settings.clear())
    assert np.abs(product(read(folder)[0].graph.node(DOWN)) - expected[DOWN]).max() < 1e-6


def test_older_compressed_tensors_checkpoints_list_each_inputs_group(tmp_path):
    order = np.random.RandomState(0).permutation(128)

    def shuffle(tensors, settings):
        octets = tensors[f"{DOWN}.weight_packed"].view(np.uint8)
        codes = np.stack([octets & 15, octets >> 4], axis=-1).reshape(64, 128)[:, order]
        tensors[f"{DOWN}.weight_packed"] = np.ascontiguousarray(codes[:, ::2] | codes[:, 1::2] << 4).view(np.int32)
        tensors[f"{DOWN}.weight_g_idx"] = (order // 64).astype(np.int32)

    plain = read(write(tmp_path / "plain", "compressed-int4")[0])[0].graph.node(DOWN)
    shuffled = read(write(tmp_path / "shuffled", "compressed-int4", shuffle)[0])[0].graph.node(DOWN)
    expected = tiny.random_tensor("probe", (128,)) @ read_constant(plain.inputs[1], {})[order].astype(np.float64)
    assert np.abs(product(shuffled) - expected).max() < 1e-6


def first_group(settings):
    return settings["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("fixture", "edit", "message"),
    [
        ("awq", lambda t, s: s.update(version="gemv"), "version.*gemv"),
        ("awq", lambda t, s: s.update(group_size=32), "qzeros has shape"),
        ("awq", lambda t, s: t[f"{DOWN}.scales"].fill(np.nan), "down_proj has NaN"),
        ("gptq-int8", lambda t, s: s.update(bits=3), "bits to 3"),
        ("gptq-int8", lambda t, s: s.update(checkpoint_format="marlin"), "marlin"),
        ("gptq-int8", lambda t, s: t[f"{DOWN}.qzeros"].fill(5), "down_proj has 8-bit weights with zero points"),
        ("gptq-act-order", lambda t, s: t[f"{DOWN}.g_idx"].fill(9), "down_proj refers to groups"),
        ("gptq-act-order", lambda t, s: t[f"{DOWN}.g_idx"][:9].fill(0), "not a multiple of 32"),
        ("gptq-act-order", lambda t, s: t.pop(f"{DOWN}.g_idx"), "no tensor.*g_idx"),
        ("compressed-int4", lambda t, s: s.update(format="mxfp4-pack-quantized"), "mxfp4"),
        ("compressed-nvfp4", lambda t, s: first_group(s).update(group_size=32), "num_bits to 4"),
        ("compressed-nvfp4", lambda t, s: t[f"{DOWN}.weight_global_scale"].fill(0), "weight_global_scale is 0"),
        ("modelopt-nvfp4", lambda t, s: s.update(quant_algo="NVFP4_AWQ"), "NVFP4_AWQ"),
        ("modelopt-nvfp4", lambda t, s: t.update({f"{DOWN}.pre_quant_scale": np.ones(128, "f4")}), "pre_quant_scale"),
        ("compressed-int4", lambda t, s: s.update(transform_config={"config_groups": 1}), "transform_config"),
        ("compressed-int4", lambda t, s: first_group(s).update(num_bits=8), "fits 0 of"),
        ("compressed-int4-zeros", lambda t, s: t.pop(f"{DOWN}.weight_zero_point"), "no tensor.*zero_point"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(fixture, edit, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        compile_model(write(tmp_path / "model", fixture, edit)[0], tmp_path / "plan")


def test_the_zero_biases_that_autogptq_saves_change_nothing(tmp_path):
    def add_biases(tensors, _):
        scales = {name: x for name, x in tensors.items() if name.endswith(".scales")}
        tensors |= {name.replace(".scales", ".bias"): np.zeros(x.shape[1], np.float16) for name, x in scales.items()}

    plain = export_model(write(tmp_path / "plain", "gptq-act-order")[0], tmp_path / "a")
    biased = export_model(write(tmp_path / "biased", "gptq-act-order", add_biases)[0], tmp_path / "b")
    assert np.array_equal(onnx_logits(plain, tiny.TOKENS), onnx_logits(biased, tiny.TOKENS))


@pytest.mark.parametrize("fixture", ["gptq-act-order", "fp8-blocks"])
def test_an_adapter_on_quantized_weights_is_refused(fixture, tmp_path):
    folder = adapters.write_adapter(write(tmp_path / "model", fixture)[0], "plain")
    with pytest.raises(ModelError, match="q_proj, which the base model has quantized"):
        export_model(folder, tmp_path / "onnx")
