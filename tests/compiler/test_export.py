import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
import tiny
from harness import plan_logits, snapshot
from large import large_only
from oracles import divergence, onnx_logits, saved

from precast.compiler import compile_model, export_model
from precast.runtime import ModelError


def exported_logits(folder):
    return onnx_logits(export_model(folder, folder.with_name(f"{folder.name}-onnx")), tiny.TOKENS)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_a_graph_matches_transformers_at_every_position_and_needs_its_feature_to(variant, tmp_path):
    changes, turned_off = tiny.VARIANTS[variant]
    folder, expected = tiny.write_checkpoint(tmp_path / "model", changes), saved("tiny")[variant]
    assert divergence(expected, exported_logits(folder)).max() < 1e-5
    tiny.edit_json(folder / "config.json", **turned_off)
    assert divergence(expected, exported_logits(folder)).max() > 1e-3


@pytest.mark.parametrize("variant", ["yarn", "tied_wide_heads", "gelu", "tanh_gelu"])
def test_a_plan_matches_transformers_at_every_position(variant, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", tiny.VARIANTS[variant][0])
    plan = compile_model(folder, tmp_path / "plan", quant="none", evaluate=False)
    errors = divergence(saved("tiny")[variant], plan_logits(plan, tiny.TOKENS))
    assert errors.mean() < 1e-5 and errors.max() < 1e-4


@pytest.mark.parametrize("quant", ["none", "int8", "int4", "fp8"])
def test_the_graph_is_standard_onnx(quant, tiny_onnx):
    onnx.checker.check_model(tiny_onnx(quant) / "model.onnx", full_check=True)
    graph = onnx.load(tiny_onnx(quant) / "model.onnx").graph
    assert {node.domain for node in graph.node} == {""}
    assert [x.name for x in graph.input][:3] == ["input_ids", "position_ids", "past_key_values.0.key"]
    assert [x.name for x in graph.output][:2] == ["logits", "present.0.key"]


def test_an_export_does_not_load_tvm(checkpoint, tmp_path):
    script = "import sys, precast.compiler as c; c.export_model(*sys.argv[1:]); print('tvm' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, checkpoint, tmp_path / "onnx"]) == b"False\n"


def test_both_spellings_of_a_config_give_the_same_files(tmp_path):
    old = tiny.write_checkpoint(tmp_path / "old", tiny.VARIANTS["llama3"][0])
    rope = {"rope_type": "llama3", "rope_theta": tiny.LLAMA["rope_theta"], **tiny.LLAMA3_ROPE}
    new = tiny.write_checkpoint(tmp_path / "new", {"rope_theta": None, "rope_parameters": rope, "dtype": "float32"})
    assert snapshot(export_model(old, tmp_path / "a").parent) == snapshot(export_model(new, tmp_path / "b").parent)


def test_shards_and_windows_line_endings_change_nothing(tmp_path, tiny_onnx):
    folder = tiny.write_checkpoint(tmp_path / "model", shards=3)
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    exported = export_model(folder, tmp_path / "onnx").parent
    for name in ("model.onnx", "model.onnx.data"):
        assert (exported / name).read_bytes() == (tiny_onnx() / name).read_bytes()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_weights_keep_their_type_and_their_values(dtype, tmp_path):
    narrow = {name: tensor.astype(dtype) for name, tensor in tiny.tensors(tiny.LLAMA).items()}
    plan = compile_model(
        tiny.write_checkpoint(tmp_path / "narrow", weights=narrow), tmp_path / "plan", quant="none", evaluate=False
    )
    wide = tiny.write_checkpoint(tmp_path / "wide", weights={name: x.astype(np.float32) for name, x in narrow.items()})
    assert divergence(exported_logits(wide), plan_logits(plan, tiny.TOKENS)).mean() < 1e-5
    weights = json.loads((plan / "plan.json").read_text())["layouts"]["panels"]["weights"]
    assert {weight["format"] for weight in weights if weight["packed"]} == {np.dtype(dtype).name}


def test_a_stored_head_that_differs_from_the_embedding_is_used(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", {"tie_word_embeddings": True}, weights=tiny.tensors(tiny.LLAMA))
    assert divergence(saved("tiny")["plain"], exported_logits(folder)).max() < 1e-5


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "model_type.*mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2}}, "spiral"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "twist": 3}}, "twist"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config.*bitsandbytes.*awq"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"intermediate_size": 128}, "gate_proj.*172"),
    ],
)
def test_a_config_that_is_not_implemented_or_not_true_is_refused_by_name(changes, named, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model")
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=named):
        compile_model(folder, tmp_path / "plan")
    assert os.listdir(tmp_path) == ["model"]  # noqa: PTH208


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "lfs": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
)
def test_a_damaged_checkpoint_file_is_named(name, damage, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", shards=2)
    DAMAGE[damage](folder / name)
    with pytest.raises(ModelError, match=name):
        compile_model(folder, tmp_path / "plan")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_damaged_onnx_file_is_named(name, damage, checkpoint, tmp_path):
    model = export_model(checkpoint, tmp_path / "onnx")
    DAMAGE[damage](model.with_name(name))
    with pytest.raises(ModelError, match=f"{name} "):
        compile_model(model, tmp_path / "plan")


def test_external_data_is_read_through_links_from_another_working_folder(tiny_onnx, tiny_plan, tmp_path, monkeypatch):
    (linked := tmp_path / "snapshots/main").mkdir(parents=True)
    for path in tiny_onnx().iterdir():
        (linked / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    plan = compile_model("snapshots/main/model.onnx", "plan", quant="int4", evaluate=False)
    assert np.array_equal(plan_logits(plan, tiny.TOKENS), plan_logits(tiny_plan("int4"), tiny.TOKENS))


def test_external_data_outside_the_folder_is_refused(checkpoint, tmp_path):
    path = export_model(checkpoint, tmp_path / "onnx")
    path.with_name("model.onnx.data").rename(tmp_path / "outside.data")
    path.write_bytes(path.read_bytes().replace(b"model.onnx.data", b"../outside.data"))
    with pytest.raises(ModelError, match="outside"):
        compile_model(path, tmp_path / "plan")


@pytest.mark.parametrize("quant", ["none", "int4"])
def test_weights_that_are_not_numbers_are_named(quant, tmp_path):
    weights = tiny.tensors(tiny.LLAMA)
    weights["model.layers.1.mlp.up_proj.weight"][5, 7] = np.nan
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj.*NaN"):
        compile_model(tiny.write_checkpoint(tmp_path / "model", weights=weights), tmp_path / "plan", quant=quant)


def write_hollow_checkpoint(folder, layers, width):
    changes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width, "head_dim": 64}
    return tiny.write_hollow_checkpoint(folder, changes)


def peak_memory(call):
    script = (
        f"from precast.compiler import *\n{call}\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    return 1024 * int(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout)


@pytest.mark.parametrize(
    ("function", "width", "at_least"),
    [
        ("export_model", 384, 2**28),
        ("compile_model", 384, 2**28),
        pytest.param("export_model", 1088, 2**31, marks=large_only),
    ],
)
def test_memory_follows_the_largest_tensor_and_not_the_model(function, width, at_least, tmp_path):
    sizes, peaks = [], []
    options = ", evaluate=False" if function == "compile_model" else ""  # measuring runs the plan, weights and all
    for layers in (4, 40):
        sizes.append(write_hollow_checkpoint(tmp_path / "model", layers, width))
        peaks.append(peak_memory(f"{function}({str(tmp_path / 'model')!r}, {str(tmp_path / 'out')!r}{options})"))
    for large in (tmp_path / "out").glob("*.data"):
        large.unlink()
    assert sizes[1] > at_least
    assert peaks[1] - peaks[0] < 0.2 * (sizes[1] - sizes[0])
