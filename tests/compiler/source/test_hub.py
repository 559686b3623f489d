import json
import shutil
from fnmatch import fnmatch

import pytest
import tiny
from gguf_files import FOLDER

from precast.compiler import export_model
from precast.compiler.incremental import freshness
from precast.compiler.source import hub
from precast.compiler.source.find import find_source
from precast.runtime import ModelError
from precast.runtime.plan.folder import Plan

QUANTIZATIONS = ["m-Q4_0.gguf", "m-Q4_K_M.gguf", "m-f16.gguf", "m-bf16.gguf", "mmproj-f16.gguf"]
PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.fixture
def repository(checkpoint, tmp_path, monkeypatch):
    """Stands in for the hub with a repository of these files. Returns the set of those downloaded."""

    def publish(*names):
        downloaded, snapshot = set(), tmp_path / "commit"

        def download(name, revision, patterns, *, progress):
            assert name == "owner/m"
            for file in (file for file in names if any(fnmatch(file, pattern) for pattern in patterns)):
                (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(
                    checkpoint / file if (checkpoint / file).exists() else FOLDER / "llama.gguf", snapshot / file
                )
                downloaded.add(file)
            return snapshot

        monkeypatch.setattr(hub, "download", download)
        monkeypatch.setattr(hub, "list_files", lambda *_: names)
        return downloaded

    return publish


@pytest.mark.parametrize(
    ("files", "tag", "remedy"),
    [
        (["tokenizer.json", "pytorch_model.bin"], "", "only pickled weights.*save_pretrained"),
        (["tokenizer.json", "cpu/q4.onnx"], "", "ONNX files.*owner/m:cpu/q4.onnx.*hf download owner/m"),
        (["adapter_model.safetensors", "training_args.bin"], "", "no model.safetensors and no GGUF"),
        (["model.safetensors", "tokenizer.model"], "", "only tokenizer.model.*Convert"),
        (["model.safetensors", "vocab.json", "merges.txt"], "", "only vocab.json and merges.txt.*Convert"),
        (["model.safetensors"], "", "no tokenizer.json.*Copy"),
        (["model.safetensors", "tokenizer.json"], ":Q4_0", "no GGUF files"),
        (QUANTIZATIONS, "", "m-Q4_0.gguf, m-Q4_K_M.gguf.*Choose one"),
        (QUANTIZATIONS, ":Q4_K", "Choose one"),
    ],
)
def test_what_a_repository_lacks_is_named_before_weights_are_downloaded(files, tag, remedy, repository, tmp_path):
    downloaded = repository("config.json", *files)
    with pytest.raises(ModelError, match=remedy):
        export_model(f"owner/m{tag}", tmp_path / "out")
    assert downloaded <= {"config.json", "tokenizer.json"}


@pytest.mark.parametrize(
    ("files", "tag", "wanted"),
    [
        (["m.gguf", "mmproj.gguf"], "", ["m.gguf"]),
        (QUANTIZATIONS, ":q4_k_m", ["m-Q4_K_M.gguf"]),
        (QUANTIZATIONS, ":F16", ["m-f16.gguf"]),
        ([*QUANTIZATIONS, "model.safetensors"], ":m-Q4_0.gguf", ["m-Q4_0.gguf"]),
        ([*QUANTIZATIONS, *PARTS], ":Q8_0", PARTS),
    ],
)
def test_only_the_chosen_gguf_file_is_downloaded(files, tag, wanted, repository):
    downloaded = repository(*files)
    assert find_source(f"owner/m{tag}", None, vet=pytest.fail, progress=False).gguf_file == wanted[0]
    assert downloaded == set(wanted)


def test_another_file_of_the_same_commit_makes_a_plan_stale(tiny_plan, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "current_commit", lambda name, _: {"owner/m": "aaa"}[name])
    folder = shutil.copytree(tiny_plan(), tmp_path / "plan")
    tiny.edit_json(folder / "report.json", source="owner/m:Q4_0", revision="aaa")
    assert not freshness.source_changes(Plan(folder), "owner/m:Q4_0", None)
    assert freshness.source_changes(Plan(folder), "owner/m:Q8_0", None)


def test_without_the_hub_the_cached_files_are_listed(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.model_info", unreachable)
    with pytest.raises(ModelError, match="no network"):
        hub.list_files("owner/m", tmp_path)
    (tmp_path / "m.gguf").touch()
    assert hub.list_files("owner/m", tmp_path) == ["m.gguf"]


OTHER_MODELS = {
    "an image classifier": {"model_type": "vit", "architectures": ["ViTForImageClassification"]},
    "a speech or audio model": {"model_type": "whisper", "vocab_size": 51865, "num_mel_bins": 80},
    "a vision model": {"architecture": "resnet50", "pretrained_cfg": {}},
    "part of a diffusion model": {"_class_name": "AutoencoderKL", "_diffusers_version": "0.30.0"},
    "a diffusion pipeline": None,
}


@pytest.mark.parametrize("kind", OTHER_MODELS)
@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_a_model_that_is_no_language_model_is_told_so_before_any_weights(kind, weights, tmp_path, monkeypatch):
    folder = tmp_path / "commit"
    folder.mkdir()
    (folder / ("config.json" if OTHER_MODELS[kind] else "model_index.json")).write_text(json.dumps(OTHER_MODELS[kind]))
    (folder / weights).touch()
    asked = []
    monkeypatch.setattr(hub, "download", lambda name, revision, patterns, progress: asked.extend(patterns) or folder)
    monkeypatch.setattr(hub, "list_files", lambda *_: [path.name for path in folder.iterdir()])
    for model in ("owner/m", folder):
        with pytest.raises(ModelError, match=f"^{model} is {kind}, not a language model[^\n]*$"):
            export_model(model, tmp_path / "out")
    assert weights not in asked
