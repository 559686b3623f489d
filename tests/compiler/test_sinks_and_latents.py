"""gpt-oss and DeepSeek-V3 from their graphs to their plans: sinks, MXFP4 experts and a cache of latents."""

import json
import platform

import emulated
import families
import gguf
import gguf_files
import gpu_runs
import numpy as np
import pytest
import tiny
from edits import Editor
from harness import plan_logits
from large import large_only
from oracles import divergence, onnx_logits
from safetensors.numpy import load_file, save_file

from precast.compiler import compile_model, export_model
from precast.compiler.graph.onnx_file import load_onnx
from precast.compiler.lower.program import read_program
from precast.compiler.source.folder import ModelFolder
from precast.quantize.formats import FORMATS
from precast.quantize.weight import Weight
from precast.runtime import ModelError
from precast.runtime.plan.folder import Plan
from precast.targets import ops
from precast.targets.layout.panels import PanelLayout

GPT_OSS = gguf_files.FOLDER / "gpt-oss.gguf"
ATTENTION = "model.layers.0.self_attn"


@pytest.fixture(scope="module", params=["gpt_oss", pytest.param("deepseek_v3", marks=large_only)])
def built(request, once):
    """An int4 graph and its plan. gpt-oss comes from a GGUF file with MXFP4 experts."""
    name = request.param
    model = GPT_OSS if name == "gpt_oss" else once(name, lambda path: families.write_checkpoint(path, name))
    graph = once(f"{name}-onnx", lambda path: export_model(model, path, quant="int4")) / "model.onnx"
    return graph, once(f"{name}-int4", lambda path: compile_model(graph, path))


def program_of(graph):
    return read_program(load_onnx(ModelFolder(graph.parent), graph.name), 256)


def test_a_quantized_plan_matches_its_graph_and_has_the_same_bits_in_any_step(built):
    graph, plan = built
    whole = plan_logits(plan, tiny.TOKENS, threads=2)
    assert np.median(divergence(onnx_logits(graph, tiny.TOKENS), whole)) < 2e-3  # rounding may swap an expert
    assert plan_logits(plan, tiny.TOKENS[:3], threads=1).tobytes() == whole[:3].tobytes()
    assert Plan(plan).report.quality.top_token_agreement > 0.8
    assert not any("no kernel reads" in note for note in Plan(plan).report.notes)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator's coroutines are written for x86-64")
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_on_an_emulated_gpu_it_matches_its_graph(name, drivers, tmp_path):
    """With no rotated weights, whose int8 activations would hide a small fault."""
    model = GPT_OSS if name == "gpt_oss" else families.write_checkpoint(tmp_path / "model", name)
    graph = export_model(model, tmp_path / "onnx", quant="none")
    plan = emulated.compile_plan(graph, tmp_path / "plan", quant="none", evaluate=False)
    prompts = [tiny.TOKENS[:3], tiny.TOKENS[:70]]
    _, sequences, logits, _, replays = emulated.on_fake_gpu(
        drivers, "sm_90", gpu_runs.mixed_batch, plan, prompts, [2, 4]
    )
    expected, actual = np.concatenate([onnx_logits(graph, x) for x in sequences]), np.concatenate(logits)
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert replays and errors.mean() < 3e-3 and errors.max() < 0.015


def test_the_heads_and_the_experts_of_deepseek_stay_quantized(tmp_path):
    model = families.write_checkpoint(tmp_path / "model", "deepseek_v3")
    calls = program_of(export_model(model, tmp_path / "onnx", quant="int4")).calls
    own = tuple(op for op in calls if isinstance(op, ops.HeadLinear | ops.MoE))
    assert [type(op) for op in own] == [ops.HeadLinear, ops.HeadLinear, ops.MoE] * 2
    assert all(matrix.format.is_rotated for matrix in ops.matrices(own))


def test_a_token_caches_its_latent_once(tmp_path):
    graph = export_model(families.write_checkpoint(tmp_path / "model", "glm4_moe_lite"), tmp_path / "onnx")
    pages = [PanelLayout().page(cache) for cache in program_of(graph).caches]
    assert [page.nbytes for page in pages] == [16 * 48 * 2] * 2  # tokens, 8 + 32 features padded, and float16


def test_mxfp4_experts_keep_their_values_and_their_size(tmp_path):
    program = program_of(export_model(GPT_OSS, tmp_path, quant="int4"))
    moe = next(op for op in program.calls if isinstance(op, ops.MoE))
    stored = {tensor.name: tensor for tensor in gguf_files.read("gpt-oss")[0].tensors}
    for matrix, part in zip(ops.matrices(moe), ("gate", "up", "down"), strict=True):
        tensor = stored[f"blk.0.ffn_{part}_exps.weight"]
        weight = program.constants[matrix].read()
        assert np.array_equal(weight.dequantize(), gguf.dequantize(tensor.data, tensor.tensor_type).reshape(-1, 32))
        assert sum(array.nbytes for array in PanelLayout().pack(matrix, weight)) == tensor.n_bytes


def test_a_checkpoint_in_mxfp4_computes_what_transformers_does(tmp_path):
    """The GGUF file was converted from this checkpoint. Its experts are drawn again, and the rest is read back."""
    tensors = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf_files.read("gpt-oss")[0].tensors}
    weights = {"model.norm.weight": tensors["output_norm.weight"], "lm_head.weight": tensors["output.weight"]}
    weights["model.embed_tokens.weight"] = tensors["token_embd.weight"]
    modules = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"} | {"self_attn.o_proj": "attn_output"}
    modules["mlp.router"] = "ffn_gate_inp"
    names = {f"{new}.{part}": f"{old}.{part}" for new, old in modules.items() for part in ("weight", "bias")}
    names |= {"input_layernorm.weight": "attn_norm.weight", "self_attn.sinks": "attn_sinks.weight"}
    names["post_attention_layernorm.weight"] = "post_attention_norm.weight"
    names["mlp.experts.down_proj_bias"] = "ffn_down_exps.bias"
    for layer in range(2):
        own = {new: tensors[f"blk.{layer}.{old}"] for new, old in names.items()}
        biases = [tensors[f"blk.{layer}.ffn_{part}_exps.bias"] for part in ("gate", "up")]
        own["mlp.experts.gate_up_proj_bias"] = np.stack(biases, axis=-1).reshape(3, 64)
        own |= {"mlp.experts.gate_up_proj": np.empty((3, 32, 64)), "mlp.experts.down_proj": np.empty((3, 32, 32))}
        weights |= {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    folder = tiny.write_checkpoint(tmp_path / "model", weights=tiny.with_mxfp4_experts(weights))
    config = {"model_type": "gpt_oss", "vocab_size": 352, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "rms_norm_eps": 0.01}
    config |= {"num_local_experts": 3, "num_experts_per_tok": 2, "experts_per_token": 2, "sliding_window": 24}
    config["rope_parameters"] = {**families.UNTRUNCATED_YARN, "factor": 4.0, "rope_theta": 500.0}
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    logits = onnx_logits(export_model(folder, tmp_path / "onnx"), gguf_files.TOKENS)[gguf_files.POSITIONS]
    assert divergence(np.load(GPT_OSS.with_suffix(".npy")), logits).max() < 1e-8


def test_codes_that_a_codebook_lacks_are_refused():
    format = FORMATS["mxfp4"]
    weight = Weight.of(format, np.full((2, 32), 5, np.int8), np.ones((2, 1), format.scale_type.numpy()))
    with pytest.raises(ModelError, match="labelled mxfp4"):
        PanelLayout().pack(ops.MatrixOperand("w", format, 2, 32), weight)


@pytest.mark.parametrize(
    "change",
    [
        lambda edit: edit.set(ATTENTION, qk_matmul_output_mode=0),
        lambda edit: edit.rewire(f"{ATTENTION}.share", 0, lambda op, odds: op("Add", odds, 1.0)),
    ],
)
def test_any_other_use_of_the_attention_scores_is_refused(change, tmp_path):
    change(edit := Editor(export_model(GPT_OSS, tmp_path / "onnx").parent, tmp_path / "edited"))
    with pytest.raises(ModelError, match=ATTENTION):
        program_of(edit.save())


def test_layers_for_multi_token_prediction_are_left_out(tmp_path):
    folder = families.write_checkpoint(tmp_path / "model", "glm4_moe_lite")
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"model.layers.2.eh_proj.weight": np.ones((2, 2), np.float32)}, path)
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)
    export_model(folder, tmp_path / "onnx")
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(ModelError, match=r"layers\.2\.eh_proj"):
        export_model(folder, tmp_path / "onnx")


@pytest.mark.parametrize(
    "change",
    [
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"n_group": 5},
        {"topk_group": 5},
        {"kv_lora_rank": 40},
        {"num_key_value_heads": 2},
    ],
    ids=str,
)
def test_a_variant_of_deepseek_that_is_not_implemented_is_refused_by_name(change, tmp_path):
    tiny.edit_json(families.write_checkpoint(tmp_path / "model", "deepseek_v3") / "config.json", **change)
    with pytest.raises(ModelError, match=f"sets {next(iter(change))}"):
        export_model(tmp_path / "model", tmp_path / "onnx")


def test_deepseek_v2_is_refused_from_gguf(tmp_path):
    path = gguf_files.rewrite("deepseek2", tmp_path / "v2.gguf", {"deepseek2.expert_gating_func": 1})
    with pytest.raises(ModelError, match=r"expert_gating_func.*DeepSeek-V2"):
        export_model(path, tmp_path / "onnx")
