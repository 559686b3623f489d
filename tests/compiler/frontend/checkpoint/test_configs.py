"""Contexts, RoPE and odd or absurd configs, against transformers. The cases are in `tests/support/configs.py`."""

import json
import struct
import subprocess
import sys
from subprocess import PIPE

import configs
import exported
import families
import gguf_files
import numpy as np
import onnxruntime
import pytest
import tiny
from harness import plan_logits
from oracles import divergence, onnx_logits, saved

from precast.compiler import compile_model, export_model
from precast.compiler.evaluate.reference import GraphLogits
from precast.compiler.frontend.model import read_model
from precast.compiler.progress import Progress
from precast.compiler.source.find import find_source
from precast.runtime import ModelError, OptionError, PrecastError
from precast.runtime.plan.folder import Plan

EXPECTED = saved("configs")


def build(model, plan, **options):
    return compile_model(model, plan, quant="none", evaluate=False, **options)


def size_of(plan):
    return sum(path.stat().st_size for path in plan.rglob("*") if path.is_file())


def test_the_default_longrope_plan_equals_transformers_on_every_sequence_that_it_accepts(tmp_path):
    model = families.write_checkpoint(tmp_path / "model", "phi3")
    plan = build(model, tmp_path / "plan")
    logits = plan_logits(plan, tiny.TOKENS[:64])[np.array(configs.SHORT_LENGTHS) - 1]
    assert divergence(EXPECTED["longrope"], logits).max() < 1e-4
    with pytest.raises(PrecastError, match="64"):
        plan_logits(plan, tiny.TOKENS[:65])
    for source in (plan, export_model(model, tmp_path / "onnx")):
        with pytest.raises(OptionError, match=r"64 positions.*longrope.*checkpoint"):
            build(source, tmp_path / "longer", max_context=65)


@pytest.mark.parametrize("kind", ["checkpoint", "gguf"])
def test_longrope_takes_its_long_factors_when_asked_for_a_longer_context_and_says_so(kind, tmp_path):
    if kind == "gguf":
        model, tokens, positions = gguf_files.FOLDER / "phi3.gguf", gguf_files.TOKENS, gguf_files.POSITIONS
        expected = np.load(gguf_files.FOLDER / "phi3.npy")
    else:
        model, tokens, positions = families.write_checkpoint(tmp_path, "phi3"), tiny.TOKENS, families.POSITIONS
        expected = families.reference("phi3")["logits"]
    display = Progress(visible=False)
    read = read_model(find_source(model, None, vet=print, progress=False), 256, display)
    graph, context = read.graph, read.max_context
    logits = np.concatenate([rows for *_, rows in GraphLogits(graph.graph, [tokens], "", display).slabs()])
    assert context == 256 and divergence(expected, logits[positions]).max() < 1e-5
    assert any("up to 64 tokens then differ from transformers" in note for note in display.notes)


def test_llama_3s_and_gemma_3s_own_configs_reach_no_further_than_they_state(tmp_path):
    llama = {"max_position_embeddings": 128, "rope_scaling": {"rope_type": "llama3", **tiny.LLAMA3_ROPE}}
    for family, changes in {"llama": llama, "gemma3_text": {"max_position_embeddings": 128}}.items():
        with pytest.raises(OptionError, match="128 positions"):
            build(configs.write_checkpoint(tmp_path / family, family, changes), tmp_path / "plan", max_context=129)


def test_a_gguf_file_takes_its_short_factors_as_its_checkpoint_does(tmp_path):
    def short_only(tensors):
        return tensors | {"rope_factors_long.weight": tensors["rope_factors_short.weight"]}

    files = gguf_files.FOLDER / "phi3.gguf", gguf_files.rewrite("phi3", tmp_path / "short.gguf", tensors=short_only)
    both = [onnx_logits(export_model(file, tmp_path / "onnx"), gguf_files.TOKENS[:64]) for file in files]
    assert np.array_equal(*both)


def test_another_exporters_file_has_the_context_that_its_rope_gives_it(tmp_path):
    path = exported.unpack("optimum-phi3", tmp_path / "model")
    tiny.edit_json(path.with_name("config.json"), rope_scaling=families.LONGROPE, original_max_position_embeddings=64)
    assert Plan(build(path, tmp_path / "plan")).manifest.max_context == 64
    with pytest.raises(OptionError, match="longrope"):
        build(path, tmp_path / "plan", max_context=65)
    path.with_name("config.json").write_text(json.dumps({"max_position_embeddings": 64, "rope_scaling": configs.YARN}))
    logits = onnx_logits(export_model(path, tmp_path / "onnx"), configs.TOKENS)
    assert divergence(exported.original_logits(path, configs.TOKENS), logits).max() < 1e-9
    assert Plan(build(path, tmp_path / "plan", max_context=256)).manifest.max_context == 256


@pytest.mark.parametrize("case", configs.STRETCHED)
def test_scaled_rope_reaches_as_far_as_its_factor_takes_it(case, tmp_path):
    model = configs.write_checkpoint(tmp_path / "model", *configs.STRETCHED[case])
    source = export_model(model, tmp_path / "onnx") if case == "linear" else model
    plan = build(source, tmp_path / "plan", max_context=256)
    assert divergence(EXPECTED[case], plan_logits(plan, configs.TOKENS)[-1:]) < 1e-4
    with pytest.raises(OptionError, match="256 positions"):
        build(source, tmp_path / "plan", max_context=257)


def test_dynamic_rope_stops_where_its_frequencies_would_start_to_change(tmp_path):
    changes = {"max_position_embeddings": 64, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}
    with pytest.raises(OptionError, match=r"64 positions.*dynamic RoPE.*yarn"):
        build(tiny.write_checkpoint(tmp_path / "model", changes), tmp_path / "plan", max_context=256)


@pytest.mark.parametrize("case", configs.ODD)
def test_an_odd_config_computes_what_it_does_in_transformers(case, tmp_path):
    graph = export_model(configs.write_checkpoint(tmp_path / "model", *configs.ODD[case]), tmp_path / "onnx")
    assert divergence(EXPECTED[case], onnx_logits(graph, configs.TOKENS)[-1:]) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ({"rope_parameters": {"rope_theta": 9.0}, "rope_scaling": configs.YARN}, "transformers would drop"),
        ({"rope_theta": 1, "rope_scaling": configs.YARN}, "rope_theta.*above 1"),
        ({"head_dim": 13}, "head_dim.*even"),
        ({"hidden_size": 4}, "hidden_size.*0 features"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(changes, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        export_model(configs.write_checkpoint(tmp_path / "model", "llama", changes), tmp_path / "onnx")


def test_a_gguf_files_attn_factor_changes_nothing_as_in_llama_cpp(tmp_path):
    path = gguf_files.rewrite("qwen2", tmp_path / "a.gguf", {"qwen2.rope.scaling.yarn_attn_factor": 0.5})
    logits = onnx_logits(export_model(path, tmp_path / "onnx"), gguf_files.TOKENS)[gguf_files.POSITIONS]
    assert divergence(np.load(gguf_files.FOLDER / "qwen2.npy"), logits).max() < 1e-8


def test_a_graph_matches_transformers_a_million_positions_on(tmp_path):
    graph = export_model(tiny.write_checkpoint(tmp_path / "model", configs.FAR), tmp_path / "onnx")
    session = onnxruntime.InferenceSession(graph)
    feeds = {x.name: np.zeros((1, 2, 0, 128), np.float32) for x in session.get_inputs()[2:]}
    feeds |= {"input_ids": [tiny.TOKENS[:64]], "position_ids": [configs.FAR_POSITIONS]}
    assert divergence(EXPECTED["far"], session.run(["logits"], feeds)[0][0, -4:]).max() < 1e-5


@pytest.mark.parametrize("kind", ["checkpoint", "onnx"])
def test_a_plans_size_and_logits_do_not_follow_its_context(kind, tmp_path):
    folder = tmp_path / "model"
    model = exported.unpack("optimum-llama", folder) if kind == "onnx" else tiny.write_checkpoint(folder, configs.FAR)
    tiny.edit_json(folder / "config.json", max_position_embeddings=1 << 20)
    short, long = build(model, tmp_path / "short", max_context=256), build(model, tmp_path / "long")
    assert Plan(long).manifest.max_context == 1 << 20 and size_of(long) < size_of(short) + 1000
    assert np.array_equal(plan_logits(short, tiny.TOKENS), plan_logits(long, tiny.TOKENS, kv_cache_tokens=256))


IN_LITTLE_MEMORY = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
from precast.cli.main import main

for line in sys.stdin:
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        status = main(json.loads(line))
    print(json.dumps([status, said.getvalue()]), flush=True)
"""


@pytest.fixture(scope="module")
def compile_in_little_memory():
    """Returns the exit code and the message. The cases share a process, since the compiler takes seconds to import."""
    with subprocess.Popen([sys.executable, "-c", IN_LITTLE_MEMORY], stdin=PIPE, stdout=PIPE, text=True) as process:

        def call(model):
            arguments = ["compile", str(model), "-o", str(model.with_name("plan"))]
            print(json.dumps(arguments), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


@pytest.mark.parametrize("field", ["max_position_embeddings", "head_dim"])
def test_an_absurd_size_exits_2_before_it_takes_memory(field, compile_in_little_memory, tmp_path):
    status, said = compile_in_little_memory(configs.write_checkpoint(tmp_path / "model", "llama", {field: 2 * 10**9}))
    assert status == 2 and f"{field} is 2000000000" in said


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "phi3", "mixtral", "qwen3_moe", "gpt2"])
def test_no_number_in_a_config_can_take_memory_or_crash(family, tmp_path):
    config, folder = families.config(family), families.write_checkpoint(tmp_path / "model", family)
    harmless = ("token_id", "window", "original_max")
    for name in [name for name, value in config.items() if type(value) in (int, float)]:
        for value in (2 * 10**9, 10**400):
            (folder / "config.json").write_text(json.dumps(config | {name: value}))
            try:
                export_model(folder, tmp_path / "onnx")
            except ModelError as error:
                assert name in str(error) or name == "partial_rotary_factor"
            else:
                is_scalar = type(config[name]) is float or name == "query_pre_attn_scalar"
                assert is_scalar or any(word in name for word in harmless), name


@pytest.mark.parametrize("name", ["gemma2", "phi3", "mixtral", "gpt2"])
def test_an_absurd_size_in_a_gguf_file_is_refused(name, tmp_path):
    sizes = [key for key in gguf_files.read(name)[1] if key.endswith(("_length", "_count", "_count_kv"))]
    for key in [key for key in sizes if "original" not in key]:
        with pytest.raises(ModelError):
            export_model(gguf_files.rewrite(name, tmp_path / "a.gguf", {key: 2 * 10**9}), tmp_path / "onnx")


@pytest.mark.parametrize(
    "counts",
    [
        struct.pack("<QQ", 10**12, 0),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 10**12),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 0, 2 * 10**9),
        struct.pack("<QQQ", 0, 1, 2 * 10**9),
        struct.pack("<QQQI", 1, 0, 0, 4 * 10**8),
    ],
    ids=["tensors", "strings", "numbers", "letters", "axes"],
)
def test_an_absurd_count_in_a_large_gguf_file_exits_2(counts, compile_in_little_memory, tmp_path):
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(b"GGUF\3\0\0\0" + counts)
        file.truncate(1 << 32)
    status, said = compile_in_little_memory(tmp_path / "a.gguf")
    assert status == 2 and "damaged in its header" in said


def test_an_absurd_context_beside_an_onnx_file_is_refused(compile_in_little_memory, tmp_path):
    path = exported.unpack("optimum-llama", tmp_path / "model")
    tiny.edit_json(path.with_name("config.json"), max_position_embeddings=10**9)
    status, said = compile_in_little_memory(path)
    assert status == 2 and "1,000,000,000 positions" in said
    path.with_name("config.json").unlink()
    with pytest.raises(OptionError, match="16,777,216 positions"):
        build(path, tmp_path / "plan", max_context=10**9)
