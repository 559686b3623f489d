"""Each family against transformers. The cases are in `tests/support/families.py`."""

import json
import shutil
from dataclasses import replace

import families
import ml_dtypes
import numpy as np
import onnx
import pytest
import tiny
from families import FAMILIES, POSITIONS
from harness import plan_logits
from large import large_only
from oracles import REAL, divergence, log_softmax, onnx_logits, saved

from precast.compiler import compile_model, export_model
from precast.compiler.evaluate.reference import GraphLogits
from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint
from precast.compiler.frontend.checkpoint.families import describe_checkpoint
from precast.compiler.frontend.checkpoint.layer import Norms
from precast.compiler.frontend.model import read_model
from precast.compiler.progress import Progress
from precast.compiler.quantization.choose import measure_weights
from precast.compiler.quantization.weights import Calibration, default_formats, quantized
from precast.compiler.source.find import find_source
from precast.compiler.source.folder import ModelFolder
from precast.runtime import ModelError

QUIET = Progress(visible=False)


def past_the_original_length(folder):
    """The references are of 200 tokens, for which transformers gives Phi-3 its long factors."""
    path = folder / "config.json"
    path.write_text(json.dumps(families.with_long_factors(json.loads(path.read_text()))))
    return folder


def graph_error(folder, family):
    graph = export_model(past_the_original_length(folder), folder.with_name("onnx"))
    return divergence(families.reference(family)["logits"], onnx_logits(graph, tiny.TOKENS)[POSITIONS]).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_matches_transformers_in_both_spellings_and_needs_each_feature_to(family, tmp_path):
    folder = families.write_checkpoint(tmp_path / "model", family)
    assert graph_error(folder, family) < 1e-5
    onnx.checker.check_model(tmp_path / "onnx/model.onnx", full_check=True)
    for change in families.features(family):
        (folder / "config.json").write_text(json.dumps(families.config(family) | change))
        assert graph_error(folder, family) > 1e-3, change
    (folder / "config.json").write_bytes(families.reference(family)["config"].item())
    assert graph_error(folder, family) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plan_matches_transformers(family, tmp_path):
    folder = families.write_checkpoint(tmp_path / "model", family)
    plan = compile_model(past_the_original_length(folder), tmp_path / "plan", quant="none", evaluate=False)
    assert divergence(families.reference(family)["logits"], plan_logits(plan, tiny.TOKENS)[POSITIONS]).max() < 1e-4
    assert "no part of" not in (plan / "report.json").read_text()


def test_longrope_takes_its_short_factors_in_a_plan_no_longer_than_the_original_context(tmp_path):
    source = find_source(families.write_checkpoint(tmp_path, "phi3"), None, vet=print, progress=False)
    for context in (None, 64, 40):
        logits = staged_logits(read_model(source, context).graph, tiny.TOKENS[:40])
        assert divergence(families.reference("phi3")["short_logits"], logits[-1:]) < 1e-5


def test_gpt2_may_be_saved_without_its_prefix_and_with_its_masks(tmp_path):
    weights = {name.removeprefix("transformer."): tensor for name, tensor in families.tensors("gpt2").items()}
    weights["h.0.attn.bias"] = np.tri(300, dtype=np.float32)[None, None]
    assert graph_error(families.write_checkpoint(tmp_path / "model", "gpt2", weights), "gpt2") < 1e-5


def staged_logits(model, tokens):
    return np.concatenate([rows for *_, rows in GraphLogits(model.graph, [tokens], "", QUIET).slabs()])


@pytest.mark.parametrize(
    ("family", "turn_off"),
    [
        ("qwen2", lambda x: x.with_attention(qkv_bias=False)),
        ("qwen3", lambda x: x.with_attention(qk_norm=None)),
        ("gemma2", lambda x: replace(x, norm_offset=0.0)),
        ("gemma2", lambda x: x.with_layers(mixer_norms=Norms("input_layernorm"))),
        ("gemma2", lambda x: replace(x, embedding_scale=1.0)),
    ],
)
def test_a_family_needs_the_features_that_its_config_does_not_mention(family, turn_off, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "require_all_used", lambda _: None)
    folder = ModelFolder(families.write_checkpoint(tmp_path, family))
    model = turn_off(describe_checkpoint(folder)[0]).export(Checkpoint.open(folder))
    assert divergence(families.reference(family)["logits"], staged_logits(model, tiny.TOKENS)[POSITIONS]).max() > 1e-3


@pytest.mark.parametrize(
    ("family", "share"),
    [
        *(
            (family, 0.9)
            for family in ("gpt2", "gemma3_text", "qwen3_moe", "qwen3_5_text", "lfm2", "gpt_oss", "deepseek_v3")
        ),
        ("gemma4_text", 0.95),
    ],
)
def test_calibration_loses_less_and_auto_can_rank_every_weight(family, share, tmp_path):
    source = find_source(families.write_checkpoint(tmp_path / "model", family), None, vet=print, progress=False)
    model, text = read_model(source), np.random.default_rng(0).integers(0, 256, (12, 128)).tolist()
    expected, losses = staged_logits(model.copy_graph(), tiny.TOKENS), []
    for calibration in (None, Calibration(text, model.cache_key(), tmp_path)):
        graph = model.copy_graph()
        with quantized(model, graph, formats := default_formats(graph, "int4"), QUIET, calibration):
            losses.append(divergence(expected, staged_logits(graph, tiny.TOKENS)).mean())
    assert losses[1] < share * losses[0]
    ranked = measure_weights(model, text[:1], tmp_path, QUIET)
    assert set(ranked) == {weight.name for weight in formats} and min(ranked.values()) > 0


def as_gptq(weights, random, *, act_order=False):
    """Each projection as random 4-bit codes, packed and as floats."""
    packed, floats = dict(weights), dict(weights)
    for name in [name for name in weights if "_proj" in name or ".experts." in name]:
        (outputs, inputs), module = packed.pop(name).shape, name.removesuffix(".weight")
        groups = (random.permutation(inputs) if act_order else np.arange(inputs)) // 32
        codes, zeros = random.integers(0, 16, (outputs, inputs)), random.integers(7, 9, (outputs, groups.max() + 1))
        scales = random.uniform(0.02, 0.04, zeros.shape).astype(np.float16)
        floats[name] = ((codes - zeros[:, groups]) * scales[:, groups]).astype(np.float32)
        parts = {"qweight": words(codes).T, "qzeros": words(zeros.T - 1), "scales": scales.T, "g_idx": np.int32(groups)}
        packed |= {f"{module}.{part}": np.ascontiguousarray(array) for part, array in parts.items()}
    return packed, {name: np.ascontiguousarray(array) for name, array in floats.items()}


def words(fields):
    padded = np.pad(fields, [(0, 0), (0, -fields.shape[1] % 8)]).reshape(len(fields), -1, 8)
    return (padded << np.arange(0, 32, 4)).sum(axis=-1).astype(np.uint32).view(np.int32)


def write_gptq(folder, family, packed):
    families.write_checkpoint(folder, family, packed)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    return folder


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_quantized_matrices_keep_their_values_when_they_are_cut_or_joined(family, tmp_path):
    packed, floats = as_gptq(families.tensors(family), np.random.default_rng(0))
    folders = write_gptq(tmp_path / "packed", family, packed), families.write_checkpoint(tmp_path / "f", family, floats)
    assert divergence(*(onnx_logits(export_model(x, x / "onnx"), tiny.TOKENS) for x in folders)).max() < 1e-6


def test_ministral_3_may_be_in_fp8_with_one_scale_a_matrix_and_static_activation_scales(tmp_path):
    packed, floats = families.tensors("mistral3"), families.tensors("mistral3")
    for name in [name for name in packed if name.startswith("language_model") and name.endswith("_proj.weight")]:
        codes, module = (packed[name] * 256).astype(ml_dtypes.float8_e4m3fn), name.removesuffix(".weight")
        floats[name] = codes.astype(np.float32) / 256
        scale = np.array(1 / 256, np.float32)
        packed |= {name: codes, f"{module}.weight_scale_inv": scale, f"{module}.activation_scale": scale}
    folders = [families.write_checkpoint(tmp_path / x, "mistral3", own) for x, own in (("a", packed), ("b", floats))]
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
    tiny.edit_json(folders[0] / "config.json", quantization_config=scheme)
    assert len(packed) == len(floats) + 2 * 14
    assert divergence(*(onnx_logits(export_model(x, x / "onnx"), tiny.TOKENS) for x in folders)).max() < 1e-6


def test_experts_in_act_order_are_refused(tmp_path):
    packed, _ = as_gptq(families.tensors("mixtral"), np.random.default_rng(0), act_order=True)
    with pytest.raises(ModelError, match=r"experts of model\.layers\.0.*act-order"):
        export_model(write_gptq(tmp_path / "model", "mixtral", packed), tmp_path / "onnx")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt2", {"model_type": "mpnet", "architectures": ["MPNetModel"]}, "'mpnet'.*implemented are bert"),
        ("gpt2", {"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "under full_attention"),
        ("gemma3", {"text_config": {**families.config("gemma3_text"), "alibi": True}}, "text_config sets alibi"),
        ("phi3", {"partial_rotary_factor": 1.0}, "long_factor.*6 positive numbers"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "model_type to 'mistral4'"),
        ("olmo3", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0}}, "under full_attention"),
        ("mixtral", {"num_experts_per_tok": 7}, "only 6 experts"),
    ],
)
def test_a_config_that_a_family_cannot_follow_gets_its_own_remedy(family, changes, message, tmp_path):
    tiny.edit_json(families.write_checkpoint(tmp_path / "model", family) / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        compile_model(tmp_path / "model", tmp_path / "plan")


def test_pickled_weights_and_an_lfs_pointer_get_their_own_remedies(tmp_path):
    weights = tiny.write_checkpoint(tmp_path / "model") / "model.safetensors"
    weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        compile_model(weights.parent, tmp_path / "plan")
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(ModelError, match=r"pickle.*save the model with transformers"):
        compile_model(weights.parent, tmp_path / "plan")


@large_only  # it fetches 3 GB
@pytest.mark.real_model
@pytest.mark.parametrize("name", REAL)
def test_real_text_matches_transformers(name, tmp_path):
    """The divergence is over the likeliest tokens, with all the others as one."""
    reference = saved(name)
    plan = compile_model(REAL[name], tmp_path / "plan", quant="none", max_context=512, evaluate=False)
    logprobs = log_softmax(plan_logits(plan, reference["tokens"])[reference["positions"]])
    shutil.rmtree(plan)
    both = reference["logprobs"].astype(np.float64), np.take_along_axis(logprobs, reference["likeliest"], axis=1)
    with_rest = [np.c_[x, np.log(np.maximum(1 - np.exp(x).sum(axis=1), 1e-6))] for x in both]
    assert divergence(*with_rest).max() < 1e-4
