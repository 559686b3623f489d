"""Hub models, through the hub's own client and a stand-in for its server."""

import json
import shutil

import adapters
import pytest
import tiny
from gguf_files import FOLDER
from harness import plan_logits, precast
from huggingface_hub import HUGGINGFACE_CO_URL_HOME as HOME
from oracles import divergence, onnx_logits
from stand_in_hub import serve_hub


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path / "hub") as served:
        served.run = lambda *arguments: precast(*arguments, env=served.env, cwd=tmp_path)
        yield served


def test_the_index_says_which_shards_to_download(hub, tiny_onnx, tmp_path):
    folder = hub.folders["owner/m"] = tiny.write_checkpoint(tmp_path / "remote", shards=2)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0", "part[a]-0"))
    for shard in folder.glob("model-0*"):
        shard.rename(shard.with_name(shard.name.replace("model-0", "part[a]-0")))
    (folder / "model-00001-of-00009.safetensors").write_text("left from an earlier upload")
    assert hub.run("export", "owner/m", "-o", "out").returncode == 0
    assert (tmp_path / "out/model.onnx.data").read_bytes() == (tiny_onnx() / "model.onnx.data").read_bytes()
    assert "model-00001-of-00009.safetensors" not in hub.downloaded


def test_a_pasted_address_names_the_model_and_its_branch(hub, checkpoint, tmp_path):
    hub.folders["owner/m@v2"] = checkpoint
    (tmp_path / "precast.toml").write_text(f'[plans.m]\nmodel = "{HOME}owner/m/tree/v2?x=1"\nevaluate = false\n')
    assert hub.run("compile").returncode == 0
    report = json.loads((tmp_path / "artifacts/m/report.json").read_text())
    assert (report["source"], report["requested_revision"]) == ("owner/m", "v2")
    assert hub.run("check", "artifacts/m", "--model", f"{HOME}owner/m/tree/v2").returncode == 0


@pytest.mark.parametrize("address", [f"{HOME}owner/m/blob/main/m-F16.gguf", "hf.co/owner/m:F16"])
def test_an_address_can_choose_a_gguf_file(address, hub, tmp_path):
    (folder := tmp_path / "remote").mkdir()
    for name in ("m-F16.gguf", "m-Q4_0.gguf"):
        shutil.copy(FOLDER / "llama.gguf", folder / name)
    hub.folders["owner/m"] = folder
    assert hub.run("export", address, "-o", "out").returncode == 0 and hub.downloaded == ["m-F16.gguf"]


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ("owner/private", "If it is private, log in with `hf auth login`"),
        (f"{HOME}owner/m/tree/main/checkpoint-500", "hf download owner/m"),
        (f"{HOME}datasets/owner/m", "not the page of a model"),
    ],
)
def test_what_cannot_be_had_is_explained(model, said, hub):
    result = hub.run("compile", model)
    assert result.returncode == 2 and said in result.stderr


def test_an_adapter_on_the_hub_brings_its_base_and_check_follows_both(hub, tmp_path):
    base = hub.folders["owner/base@v1"] = adapters.write_base(tmp_path / "base", "plain")
    hub.folders["owner/m"] = adapters.write_adapter(tmp_path / "remote", "plain", "owner/base", revision="v1")
    assert hub.run("compile", "owner/m", "-o", "plan", "--quant", "none", "--no-eval").returncode == 0
    logits = plan_logits(tmp_path / "plan", adapters.TOKENS)[adapters.POSITIONS]
    assert divergence(adapters.expected("plain"), logits).max() < 1e-4
    assert hub.run("check", "plan").returncode == hub.run("check", "plan", "--model", "remote").returncode == 0
    tiny.edit_json(base / "config.json", rope_theta=9.0)
    hub.downloaded.clear()
    for result in (hub.run("check", "plan"), hub.run("check", "plan", "--model", "remote")):
        assert result.returncode == 1 and "base model: owner/base is at" in result.stdout and not hub.downloaded


def test_a_repository_that_also_holds_merged_weights_gets_its_adapter_once(hub, tmp_path):
    hub.folders["owner/base"] = adapters.write_base(tmp_path / "base", "plain")
    merged = tiny.write_checkpoint(tmp_path / "remote", weights=tiny.tensors(tiny.LLAMA, seed=1))
    hub.folders["owner/m"] = adapters.write_adapter(merged, "plain", "owner/base")
    assert hub.run("export", "owner/m", "-o", "out").returncode == 0
    logits = onnx_logits(tmp_path / "out/model.onnx", adapters.TOKENS)[adapters.POSITIONS]
    assert divergence(adapters.expected("plain"), logits).max() < 1e-4
