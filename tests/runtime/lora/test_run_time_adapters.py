"""Adapters that are applied as requests run, against what peft computes: see tests/references/make_adapters.py."""

import json
import shutil
from pathlib import Path

import adapters
import ml_dtypes
import numpy as np
import pytest
import tiny
from harness import plan_logits
from oracles import divergence
from safetensors.numpy import load_file, save_file

from precast.cli.main import main
from precast.compiler import compile_model
from precast.runtime import Engine, ModelError, OptionError, PlanError, SamplingParams
from precast.runtime.engine_core import EngineCore, EngineOptions
from precast.runtime.lora.adapter import read_adapter
from precast.runtime.lora.fit import is_same_model, module_key

NAMES = ("plain", "rslora", "patterns", "high_ranks")
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: adapters.write_adapter(tmp_path_factory.mktemp(name), name) for name in NAMES}


def error_of(name, logits):
    return divergence(adapters.expected(name), logits[adapters.POSITIONS]).max()


def greedy(lora, max_tokens=6):
    return SamplingParams(lora=lora, max_tokens=max_tokens, temperature=0, logprobs=2, ignore_eos=True)


def test_each_adapter_gives_pefts_logits_and_leaves_the_bases_bits(tiny_plan, folders):
    with Engine(tiny_plan("none"), lora=folders) as engine:
        for name in NAMES:
            assert error_of(name, engine.logits(adapters.TOKENS, lora=name)) < 1e-4
        base = engine.logits(adapters.TOKENS)
    assert np.array_equal(base, plan_logits(tiny_plan("none"), adapters.TOKENS))
    assert min(error_of(name, base) for name in NAMES) > 0.01


@pytest.mark.parametrize("name", ["phi3", "gpt2_layers", "qwen3_5", "tied_head"])
def test_fused_transposed_interleaved_and_tied_matrices_take_their_own_rows(name, tmp_path):
    plan = compile_model(adapters.write_base(tmp_path / "base", name), tmp_path / "plan", quant="none", evaluate=False)

    def drop_saved_head(tensors):  # as with `save_embedding_layers=False`
        for key in [key for key in tensors if "lora_" not in key]:
            weights[key] = tensors.pop(key)

    weights = {}
    folder = adapters.write_adapter(tmp_path / "tuned", name, edit=drop_saved_head)
    with Engine(plan, lora={name: folder}) as engine:
        logits = engine.logits(adapters.TOKENS, lora=name)
    if weights:  # peft's logits are with the saved head, so compare with the merge, which is held to peft's
        merged = compile_model(tmp_path / "base", tmp_path / "merged", lora=folder, quant="none", evaluate=False)
        assert divergence(plan_logits(merged, adapters.TOKENS), logits).max() < 1e-4
    else:
        assert error_of(name, logits) < 1e-4


def test_a_quantized_plan_loses_about_as_much_with_an_adapter_as_without(tiny_plan, folders):
    logits = {}
    for quant in ("none", "int8"):
        with Engine(tiny_plan(quant), lora=folders) as engine:
            logits[quant] = [engine.logits(tiny.TOKENS, lora=name) for name in (None, *NAMES)]
    base, *adapted = (divergence(*pair).mean() for pair in zip(logits["none"], logits["int8"], strict=True))
    assert max(adapted) < 3 * base


@pytest.mark.parametrize(("seed", "options"), [(0, {}), (1, {"speculate": "ngram"}), (2, {"kv_cache_tokens": 256})])
def test_a_reply_has_the_same_bits_in_any_batch_and_with_anything_cached(seed, options, tiny_plan, folders):
    random = np.random.default_rng(seed)
    prompts = [tiny.TOKENS[:length] for length in random.choice([1, 2, 33, 70, 150], 24)]
    params = [greedy([None, *NAMES][number]) for number in random.integers(0, 5, 24)]
    with Engine(tiny_plan(), lora=folders, prefix_cache=False, threads=1) as engine:
        alone = [engine.generate([prompt], own)[0].logprobs for prompt, own in zip(prompts, params, strict=True)]
    draft = {"draft": tiny_plan()} if seed == 0 else {}  # the same library, on the same thread
    with Engine(tiny_plan(), lora=dict(reversed(folders.items())), threads=3, **options, **draft) as engine:
        for _ in range(2):
            assert [reply.logprobs for reply in engine.generate(prompts, params)] == alone


@pytest.mark.parametrize("hybrid_plan", ["qwen3_5_text"], indirect=True)
def test_pages_and_snapshots_are_found_only_under_their_own_adapter(hybrid_plan, tmp_path):
    lora = {name: adapters.write_adapter(tmp_path / name, "qwen3_5", lora_alpha=len(name)) for name in ("a", "bbb")}
    core = EngineCore(hybrid_plan, EngineOptions(lora=lora))
    try:
        runs = [core.prepare(tiny.TOKENS[:100], greedy(name)) for name in (None, "a", "bbb") * 2]
        replies = [next(core.complete([run])).logprobs for run in runs]
    finally:
        core.close()
    assert [run.num_cached_tokens > 0 for run in runs] == [False] * 3 + [True] * 3
    assert replies[:3] == replies[3:] and replies[0] != replies[1] != replies[2]


def test_an_export_and_a_plan_that_is_lowered_again_take_adapters(tiny_onnx, folders, tmp_path):
    plan = compile_model(tiny_onnx(), tmp_path / "plan", quant="none", evaluate=False)
    with Engine(compile_model(plan, tmp_path / "again"), lora=folders) as engine:
        assert error_of("plain", engine.logits(adapters.TOKENS, lora="plain")) < 1e-4


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_factors_of_sixteen_bits_are_read_as_their_values(dtype, folders, tmp_path):
    tensors = load_file(folders["plain"] / "adapter_model.safetensors")
    tensors[f"{QUERIES}.lora_B.weight"][:] = 0  # as peft starts it
    read = []
    for stored in (dtype, np.float32):
        folder = shutil.copytree(folders["plain"], tmp_path / np.dtype(stored).name)
        save_file(
            {key: x.astype(dtype).astype(stored) for key, x in tensors.items()}, folder / "adapter_model.safetensors"
        )
        read.append(read_adapter(folder).factors)
    np.testing.assert_equal(*({name: vars(x) for name, x in factors.items()} for factors in read))
    assert all(np.isfinite(x.scales).all() for x in read[0].values())


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("dora", {}, "use_dora.*compile MODEL --lora"),
        ("saved_modules", {}, "modules_to_save"),
        ("biases", {}, "replaces the bias of"),
        ("tied_embedding", {}, "adapts the embedding model.embed_tokens"),
        ("added_tokens", {}, "replaces the weight of"),
        ("plain", {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ("plain", {"peft_type": "IA3"}, "peft_type"),
        ("plain", {"r": 5}, "gives it rank 5"),
        ("plain", {"target_modules": ["q_proj"]}, "does not target"),
        ("plain", {"edit": lambda x: x.pop(f"{QUERIES}.lora_B.weight")}, "lora_B is missing"),
        ("plain", {"edit": lambda x: x[f"{QUERIES}.lora_A.weight"].fill(np.nan)}, "NaN"),
        ("plain", {"edit": lambda x: x.update({f"{QUERIES}.lora_E": np.ones(1, np.float32)})}, "lora_E"),
        ("plain", {"edit": dict.clear}, "holds no tensors"),
        ("qwen3_5", {"base": "org/other"}, "does not fit tiny.*trained on, org/other"),
        ("gpt2_layers", {}, "transformer.h.0.attn.c_attn, and the plan has no such matrix"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(name, changes, named, tiny_plan, tmp_path):
    with pytest.raises(ModelError, match=named):
        Engine(tiny_plan(), lora={"x": adapters.write_adapter(tmp_path, name, **changes)})


def test_bad_names_folders_and_plans_get_their_remedies(tiny_plan, folders, tmp_path):
    with Engine(tiny_plan(), lora=folders) as engine, pytest.raises(OptionError, match="Choose from plain, rslora"):
        engine.generate("Hi", greedy("plan"))
    with pytest.raises(OptionError, match="map names"):
        Engine(tiny_plan(), lora=str(folders["plain"]))
    with pytest.raises(ModelError, match="does not exist"):
        Engine(tiny_plan(), lora={"x": tmp_path / "gone"})
    (adapters.write_adapter(tmp_path, "plain") / "adapter_model.safetensors").write_bytes(b"\1" * 99)
    with pytest.raises(ModelError, match="cut short"):
        Engine(tiny_plan(), lora={"x": tmp_path})
    with pytest.raises(PlanError, match=r"earlier Precast.*again from its model"):
        Engine(Path(tiny.__file__).parents[1] / "fixtures/plan-format-1", lora=folders)


def test_a_hub_model_refuses_an_adapter_that_names_another_of_its_shape(tiny_plan, tmp_path):
    plan = shutil.copytree(tiny_plan(), tmp_path / "plan")
    tiny.edit_json(plan / "report.json", source="org/Tiny-Instruct")
    Engine(plan, lora={"x": adapters.write_adapter(tmp_path / "a", "plain", "mirror/tiny-instruct-bnb-4bit")}).close()
    with pytest.raises(ModelError, match=r"trained on org/Tiny, not on org/Tiny-Instruct.*base_model_name_or_path"):
        Engine(plan, lora={"x": adapters.write_adapter(tmp_path / "b", "plain", "org/Tiny")})
    assert is_same_model("meta-llama/Meta-Llama-3.1-8B", "someone/Llama-3.1-8B-GGUF:Q4_K_M")
    assert not is_same_model("Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-Coder-7B")
    assert {module_key(f"{x}.layers.0") for x in ("model", "model.language_model", "language_model.model")} == {
        "layers.0"
    }


def test_a_prompt_files_lines_choose_by_model(tiny_plan, folders, tmp_path, capsys):
    def request(model):
        return {"model": model, "prompt": "Hi", "max_tokens": 8, "temperature": 0}

    with Engine(tiny_plan(), lora=folders) as engine:
        params = [SamplingParams(lora=name, max_tokens=8, temperature=0) for name in ("plain", "patterns", None)]
        first, second, base = (reply.text for reply in engine.generate(["Hi"] * 3, params))
    lines = [{"prompt": "Hi"}, {**request("b"), "own": 1}, request("b"), request("tiny"), request("typo")]
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = ["run", tiny_plan(), "--raw", "--max-tokens", 8, "--input", prompts]
    command += ["--lora", f"a={folders['plain']}", "--lora", f"b={folders['patterns']}"]
    assert main(list(map(str, command))) == 2
    *records, failed = map(json.loads, capsys.readouterr().out.split("\n")[:-1])
    assert [x.get("choices", [x])[0]["text"] for x in records] == [first, second, second, base]
    assert len({first, second, base}) == 3 and records[2]["model"] == "b"
    assert "tiny, a, b" in failed["error"]["message"]
