"""Graphs with recurrent layers, through export, quantization and lowering. Their logits are in `test_families.py`."""

import json

import families
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import tiny
from harness import plan_logits
from oracles import divergence, empty_past, onnx_logits

from precast.compiler import compile_model, export_model
from precast.compiler.frontend.checkpoint.config import Config
from precast.compiler.frontend.checkpoint.families import describe_config
from precast.compiler.lower.program import read_program
from precast.runtime import ModelError
from precast.targets import ops

MIXERS = ["qwen3_5_text", "lfm2", "granitemoehybrid"]


def exported(family, folder, **options):
    return export_model(families.write_checkpoint(folder / "model", family), folder / "onnx", **options)


@pytest.mark.parametrize("family", MIXERS)
def test_onnx_runtime_goes_on_from_a_graph_s_present_state(family, tmp_path):
    path = exported(family, tmp_path)
    session = onnxruntime.InferenceSession(path)
    past = {x.name: empty_past(x.shape) for x in session.get_inputs()[2:]}
    rows = []
    for start, stop in ((0, 1), (1, 9), (9, 10), (10, 30)):
        given = {"input_ids": [tiny.TOKENS[start:stop]], "position_ids": [list(range(start, stop))]}
        logits, *present = session.run(None, given | past)
        past = dict(zip(past, present, strict=True))
        rows.append(logits[0])
    assert divergence(onnx_logits(path, tiny.TOKENS[:30]), np.concatenate(rows)).max() < 1e-8


@pytest.mark.parametrize(
    ("family", "mixer", "gates"),
    [
        ("qwen3_5_text", [ops.Convolve, ops.Scan], 2),
        ("granitemoehybrid", [ops.Convolve, ops.Scan], 1),
        ("lfm2_moe", [ops.Convolve], 0),
    ],
)
def test_a_mixer_is_fused_between_two_matmuls_and_its_gates_stay_float(family, mixer, gates, tmp_path):
    calls = read_program(ir.load(exported(family, tmp_path, quant="int4")), 256).calls
    first = next(i for i, op in enumerate(calls) if isinstance(op, ops.Linear))
    assert [type(op) for op in calls[first : first + len(mixer) + 2]] == [ops.Linear, *mixer, ops.Linear]
    formats = [matrix.format.name for matrix in ops.matrices(calls[first])]
    assert calls[first].norm and formats.count("float32") == gates and set(formats) <= {"int4", "float32"}


def test_a_plan_from_onnx_has_its_loss_measured_and_is_lowered_again_from_itself(tmp_path):
    plan = compile_model(exported("granite_4_mamba_only", tmp_path), tmp_path / "plan")
    assert 0 < json.loads((plan / "report.json").read_text())["quality"]["kld"] < 0.01
    again = compile_model(plan, tmp_path / "again", max_context=256, evaluate=False)
    assert plan_logits(again, tiny.TOKENS).tobytes() == plan_logits(plan, tiny.TOKENS).tobytes()


def test_a_function_whose_body_was_edited_is_not_lowered_by_its_name(tmp_path):
    path = exported("qwen3_5_text", tmp_path)
    model = onnx.load(path)
    rule = next(function for function in model.functions if function.name == "GatedDeltaRule")
    scan = next(node for node in rule.node if node.op_type == "Scan")
    body = onnx.helper.get_node_attr_value(scan, "body")
    next(node for node in body.node if node.op_type == "Sub").op_type = "Add"
    onnx.save(model, path)
    with pytest.raises(ModelError, match="Cannot lower"):
        compile_model(path, tmp_path / "plan", quant="none", evaluate=False)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_qwen3_5_may_be_saved_under_either_prefix_and_with_its_other_heads(prefix, tmp_path):
    weights = {
        name.replace("model.language_model.", "model.").replace("model.", prefix): tensor
        for name, tensor in families.tensors("qwen3_5_text").items()
    }
    weights |= dict.fromkeys(("mtp.fc.weight", "model.visual.pos_embed.weight"), np.ones((2, 2), np.float32))
    folder = families.write_checkpoint(tmp_path / "model", "qwen3_5_text", weights)
    published = {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    text = families.config("qwen3_5_text") | published
    whole = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "image_token_id": 7}
    (folder / "config.json").write_text(json.dumps(whole | {"text_config": text, "vision_config": {"depth": 1}}))
    logits = onnx_logits(export_model(folder, tmp_path / "onnx"), tiny.TOKENS)[families.POSITIONS]
    assert divergence(families.reference("qwen3_5_text")["logits"], logits).max() < 1e-5


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("qwen3_5_text", "linear_num_key_heads", 4),
        ("qwen3_5_text", "linear_key_head_dim", 1 << 30),
        ("qwen3_next", "layer_types", ["linear_attention", "sliding_attention"]),
        ("lfm2", "conv_L_cache", 1),
        ("lfm2", "block_use_swiglu", False),
        ("granitemoehybrid", "time_step_limit", [0.001, 0.1]),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "normalization_function", "layernorm"),
        ("granitemoehybrid", "mamba_n_groups", 4),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(family, field, value, tmp_path):
    tiny.edit_json(families.write_checkpoint(tmp_path / "model", family) / "config.json", **{field: value})
    with pytest.raises(ModelError, match=field):
        compile_model(tmp_path / "model", tmp_path / "plan")


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("qwen3_5_text", {"mamba_ssm_dtype": "float32", "mtp_use_dedicated_embeddings": False, "mlp_only_layers": []}),
        ("qwen3_next", {"use_sliding_window": False, "rope_scaling": None, "decoder_sparse_step": 1}),
        ("lfm2", {"block_dim": 72, "block_use_swiglu": True, "conv_dim": 72, "num_heads": 6, "use_pos_enc": True}),
        (
            "granite_4_attention_only",
            {"init_method": "mup", "normalization_function": "rmsnorm", "mamba_d_head": 24, "mamba_chunk_size": 256},
        ),
    ],
)
def test_a_published_config_s_other_fields_change_nothing_and_get_no_note(family, published):
    config = Config(families.config(family) | published)
    assert describe_config(config) == describe_config(Config(families.config(family))) and not config.unread()
