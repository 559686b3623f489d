"""LoRA adapters, against what peft computes: see tests/references/make_adapters.py."""

import tracemalloc

import adapters
import numpy as np
import pytest
import tiny
from harness import plan_logits
from oracles import divergence, onnx_logits

from precast.cli.main import main
from precast.compiler import compile_model, export_model
from precast.runtime import ModelError

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def base(tmp_path):
    return adapters.write_base(tmp_path / "base", "plain")


def error_of(name, logits):
    return divergence(adapters.expected(name), logits[adapters.POSITIONS]).max()


@pytest.mark.parametrize("name", adapters.CASES)
def test_an_adapter_is_merged_as_peft_loads_it(name, tmp_path):
    folder = adapters.write_adapter(adapters.write_base(tmp_path / "model", name), name)
    assert error_of(name, onnx_logits(export_model(folder, tmp_path / "onnx"), adapters.TOKENS)) < 1e-4


def test_a_head_that_peft_keeps_tied_is_stored_once(tmp_path):
    folder = adapters.write_base(tmp_path / "model", "kept_tied")
    plain = export_model(folder, tmp_path / "plain").with_name("model.onnx.data")
    tuned = export_model(adapters.write_adapter(folder, "kept_tied"), tmp_path / "tuned").with_name("model.onnx.data")
    assert plain.stat().st_size == tuned.stat().st_size and plain.read_bytes() != tuned.read_bytes()


def test_a_stored_head_that_differs_from_the_embedding_stays_apart_under_an_adapter(tmp_path):
    logits = []
    for tied in (True, False):
        changes = tiny.VARIANTS[adapters.TIED][0] | {"tie_word_embeddings": tied}
        weights = tiny.tensors(tiny.LLAMA | changes | {"tie_word_embeddings": False})
        folder = adapters.write_adapter(
            tiny.write_checkpoint(tmp_path / "model", changes, weights=weights), "tied_head"
        )
        logits.append(onnx_logits(export_model(folder, tmp_path / "onnx"), adapters.TOKENS))
    assert np.array_equal(*logits)


def test_an_adapter_alone_finds_its_base_and_check_follows_both(base, tmp_path, capsys):
    folder = adapters.write_adapter(tmp_path / "tuned", "plain", base)
    plan = compile_model(folder, tmp_path / "plan", quant="none", evaluate=False)
    assert error_of("plain", plan_logits(plan, adapters.TOKENS)) < 1e-4 and main(["check", str(plan)]) == 0

    tiny.write_checkpoint(base, weights=tiny.tensors(tiny.LLAMA, seed=1))
    assert main(["check", str(plan)]) == 1 and "base model: model.safetensors changed" in capsys.readouterr().out
    compile_model(folder, plan, quant="none", evaluate=False)
    assert error_of("plain", plan_logits(plan, adapters.TOKENS)) > 0.1 and main(["check", str(plan)]) == 0

    tiny.edit_json(folder / "adapter_config.json", lora_alpha=7)
    assert main(["check", str(plan)]) == 1 and "adapter: adapter_config.json changed" in capsys.readouterr().out


def test_lora_merges_into_the_model_that_is_named_and_check_follows_both(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = adapters.write_adapter(tmp_path / "tuned", "plain", "/gone/base")
    assert main(["compile", "base", "--lora", "tuned", "--quant", "none", "--no-eval"]) == 0
    plan = tmp_path / "artifacts/base-tuned-none"
    assert error_of("plain", plan_logits(plan, adapters.TOKENS)) < 1e-4 and main(["check", str(plan)]) == 0

    table = f"[plans.tuned]\nmodel = 'base'\nquant = 'none'\nevaluate = false\noutput = '{plan}'\n"
    (tmp_path / "precast.toml").write_text(f"{table}lora = 'tuned'")
    assert main(["check"]) == 0
    (tmp_path / "precast.toml").write_text(table)
    assert main(["check"]) == 1 and "has one merged in" in capsys.readouterr().out
    (tmp_path / "precast.toml").unlink()

    tiny.edit_json(folder / "adapter_config.json", lora_alpha=0)
    assert main(["check", str(plan)]) == 1 and "adapter: adapter_config.json changed" in capsys.readouterr().out
    compile_model(base, plan, lora=folder, quant="none", evaluate=False)
    assert error_of("plain", plan_logits(plan, adapters.TOKENS)) > 0.1 and main(["check", str(plan)]) == 0
    tiny.write_checkpoint(base, weights=tiny.tensors(tiny.LLAMA, seed=1))
    assert main(["check", str(plan)]) == 1 and "weights: model.safetensors changed" in capsys.readouterr().out


def test_lora_refuses_what_it_cannot_merge_into(base, tiny_plan, tiny_onnx, tmp_path, capsys):
    folder = adapters.write_adapter(tmp_path / "tuned", "plain", "org/other")
    for arguments, cause in [
        ([tiny_plan(), "--lora", folder], "is a plan"),
        ([tiny_onnx(), "--lora", folder], "plain checkpoint"),
        (["org/model", "--lora", folder], "trained on org/other, not on org/model"),
        ([base, "--lora", base], "has no adapter_config.json"),
        ([base, "--lora", folder, "--lora", folder], "merges one"),
    ]:
        assert main(["compile", *map(str, arguments), "-o", str(tmp_path / "plan")]) == 2
        assert cause in " ".join(capsys.readouterr().err.split())


def test_an_adapter_that_appears_later_makes_the_plan_stale(base, tmp_path, capsys):
    plan = compile_model(base, tmp_path / "plan", quant="none", evaluate=False)
    adapters.write_adapter(base, "plain")
    assert main(["check", str(plan)]) == 1 and "adapter_model.safetensors was added" in capsys.readouterr().out
    compile_model(base, plan, quant="none", evaluate=False)
    assert error_of("plain", plan_logits(plan, adapters.TOKENS)) < 1e-4


def test_an_adapters_own_tokenizer_takes_nothing_from_the_bases(base, tmp_path):
    (base / "chat_template.jinja").write_text("the base's")
    folder = adapters.write_adapter(tmp_path / "tuned", "plain", base)
    assert (export_model(folder, tmp_path / "out").parent / "chat_template.jinja").read_text() == "the base's"
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes(tiny.tokenizer_files()[name])
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "bitsandbytes"}}')  # as in QLoRA
    out = export_model(folder, tmp_path / "out").parent
    assert not (out / "chat_template.jinja").exists() and (out / "generation_config.json").exists()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3", "feedforward_modules": ["down_proj"]}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"lora_bias": True}, "lora_bias"),
        ({"use_next_years_lora": True}, "use_next_years_lora"),
        ({"r": 5}, r"lora_A has shape \[4, 72\]"),
        ({"r": "4"}, "`r`"),
        ({"rank_pattern": {"(": 2}}, "cannot be read"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"target_modules": ["q_proj"]}, "k_proj, which adapter_config.json does not target"),
        ({"layers_to_transform": 1, "target_modules": ["q_proj"]}, "layers.0.self_attn.q_proj, which"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/gone/base"}, "adapter of /gone/base.*base_model_name_or_path"),
    ],
)
def test_a_config_that_is_not_implemented_or_not_true_is_refused_by_name(changes, named, base, tmp_path):
    with pytest.raises(ModelError, match=named):
        export_model(adapters.write_adapter(tmp_path / "tuned", "plain", base, **changes), tmp_path / "out")


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda x: x.pop(f"{QUERIES}.lora_B.weight"), "lora_B is missing"),
        (lambda x: x.update({f"{QUERIES}.lora_E": np.ones((4, 1), np.float32)}), "lora_E"),
        (lambda x: x.update({f"{QUERIES}.lora_magnitude_vector": np.ones(72, np.float32)}), "lora_magnitude_vector"),
        (lambda x: x.update({"base_model.model.score.weight": np.ones((2, 72), np.float32)}), "score.weight"),
        (lambda x: x.clear(), "holds no tensors"),
    ],
)
def test_no_tensor_of_an_adapter_is_ignored(edit, named, base, tmp_path):
    with pytest.raises(ModelError, match=named):
        export_model(adapters.write_adapter(base, "plain", edit=edit), tmp_path / "out")


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_not_taken_for_a_plain_model(name, base, tmp_path):
    (adapters.write_adapter(base, "plain") / name).unlink()
    with pytest.raises(ModelError, match=name):
        export_model(base, tmp_path / "out")


def test_merging_holds_one_tensor_at_a_time(tmp_path):
    config = {"num_hidden_layers": 24, "hidden_size": 384, "intermediate_size": 1024, "head_dim": 64}
    size = tiny.write_hollow_checkpoint(folder := tmp_path / "model", config)

    def cover_every_matrix(tensors):
        tensors.clear()
        for name, shape in tiny.shapes({**tiny.LLAMA, **config}).items():
            if "_proj" in name:
                tensors[name.replace("weight", "lora_A.weight")] = np.ones((4, shape[1]), np.float32)
                tensors[name.replace("weight", "lora_B.weight")] = np.ones((shape[0], 4), np.float32)

    adapters.write_adapter(folder, "plain", edit=cover_every_matrix, target_modules="all-linear")
    export_model(adapters.write_base(tmp_path / "small", "plain"), tmp_path / "out")  # so that imports do not count
    tracemalloc.start()
    try:
        data = export_model(folder, tmp_path / "out").with_name("model.onnx.data")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    middle = np.fromfile(data, np.float32, 1 << 18, offset=data.stat().st_size // 2 // 64 * 64)
    assert peak < size / 8 and np.median(middle) == 6
    data.unlink()
