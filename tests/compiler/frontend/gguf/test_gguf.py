import json
import shutil

import gguf
import numpy as np
import onnx_ir as ir
import pytest
from gguf_files import FOLDER, POSITIONS, TEXTS, TOKENS, read, rewrite
from harness import plan_logits, snapshot
from oracles import divergence, onnx_logits

from precast.cli.main import main
from precast.compiler import compile_model, export_model
from precast.compiler.frontend.gguf.architectures import ARCHITECTURES
from precast.compiler.frontend.gguf.header import read_header
from precast.compiler.frontend.gguf.tokenizer import PRE_TOKENIZERS
from precast.compiler.frontend.model import read_model
from precast.compiler.frontend.tokenizer import read_tokenizer_files
from precast.compiler.lower.program import read_program
from precast.compiler.progress import Progress
from precast.compiler.source.find import local_source
from precast.runtime import ModelError
from precast.runtime.plan.folder import Plan
from precast.runtime.text.tokenizer import Tokenizer
from precast.targets import ops

EXPECTED = {path.stem: np.load(path) for path in FOLDER.glob("*.npy")}
LONG = {"phi3": {"phi3.rope.scaling.original_context_length": 1}}  # the references have longrope's long factors
Type = gguf.GGMLQuantizationType


def exported_logits(model, folder):
    return onnx_logits(export_model(model, folder), TOKENS)[POSITIONS]


def tokenizer_of(path):
    return Tokenizer(read_tokenizer_files(local_source(path, None).folder))


def as_type(kind):
    def convert(tensors):
        floats = {name: gguf.dequantize(*tensor) for name, tensor in tensors.items()}
        return {name: (gguf.quantize(x, kind), kind) if x.ndim > 1 else tensors[name] for name, x in floats.items()}

    return convert


@pytest.mark.parametrize("name", [*ARCHITECTURES, "mistral", "mixtral", "granite4", "gemma4-moe", "mixed"])
def test_a_file_computes_what_transformers_does(name, tmp_path):
    path = rewrite(name, tmp_path / "long.gguf", LONG[name]) if name in LONG else FOLDER / f"{name}.gguf"
    assert divergence(EXPECTED[name], exported_logits(path, tmp_path / "out")).max() < 1e-8


@pytest.mark.parametrize(
    ("name", "kind", "bound"),
    [*((name, Type.F32, 1e-8) for name in ARCHITECTURES), ("llama", Type.F16, 1e-5), ("llama", Type.BF16, 1e-3)],
)
def test_float_files_do_too(name, kind, bound, tmp_path):
    path = rewrite(name, tmp_path / "float.gguf", LONG.get(name, {}), tensors=as_type(kind))
    assert divergence(EXPECTED[name], exported_logits(path, tmp_path / "out")).max() < bound


def test_llama_3_needs_its_rope_tensor(tmp_path):
    path = rewrite("llama", tmp_path / "a.gguf", tensors=lambda all: {k: all[k] for k in all if "rope" not in k})
    assert divergence(EXPECTED["llama"], exported_logits(path, tmp_path / "out")).max() > 1e-3


def test_types_that_our_formats_hold_keep_their_values_whatever_quant_is(tmp_path):
    graph = ir.load(export_model(FOLDER / "mixed.gguf", tmp_path / "out", quant="fp8"))
    constants = read_program(graph, 256).constants
    kept = [(x.format.name, constants[x].read()) for x in constants if isinstance(x, ops.MatrixOperand)]
    stored = {tensor.name: tensor for tensor in read("mixed")[0].tensors}
    layer = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    for name, (format, weights) in zip(["token_embd", *(f"blk.0.{x}" for x in layer)], kept, strict=True):
        tensor = stored[f"{name}.weight"]
        assert format == ("int4-g32" if tensor.tensor_type == Type.Q4_0 else tensor.tensor_type.name.lower())
        assert weights.format.has_mins or (weights.scales() < 0).any()
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert sorted(weights.dequantize().tolist()) == sorted(values.tolist())  # the rows of q and k change places
    assert {format for format, _ in kept} == {"int4-g32", "q6_k", "q5_k", "q5_0", "q4_k", "q2_k", "iq4_nl"}


def test_the_other_types_become_int8_and_compile_says_so(tmp_path):
    def ternary(tensors):
        return tensors | as_type(Type.TQ2_0)({name: x for name, x in tensors.items() if "ffn_up" in name})

    path = rewrite("mixed", tmp_path / "a.gguf", tensors=ternary)
    read_model(local_source(path, None), None, display := Progress(visible=False))
    assert any("holds TQ2_0 exactly" in note and "int8" in note for note in display.notes)
    constants = read_program(ir.load(export_model(path, tmp_path / "out", quant="int8")), 256).constants
    assert [x.format.name for x in constants if isinstance(x, ops.MatrixOperand)][6] == "int8"


@pytest.fixture(scope="module")
def mixed_plan(once):
    return once("gguf-mixed", lambda path: compile_model(FOLDER / "mixed.gguf", path))


def test_a_plan_of_mixed_types_computes_what_the_file_does(mixed_plan):
    report = Plan(mixed_plan).report
    assert divergence(EXPECTED["mixed"], plan_logits(mixed_plan, TOKENS)[POSITIONS]).max() < 0.02
    assert report.quality.kld < 0.02


def test_every_command_takes_a_file_and_follows_its_changes(mixed_plan, tmp_path, monkeypatch, capsys):
    def precast(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    model, plan = shutil.copy(FOLDER / "mixed.gguf", "mixed.gguf"), shutil.copytree(mixed_plan, "artifacts/mixed-int8")
    status, reply = precast("run", model, "-p", "Hi", "--max-tokens", 3, "--ignore-eos", "--json")
    assert status == 0 and len(json.loads(reply)["token_ids"]) == 3
    assert "up to date" in precast("compile", model)[1]
    (tmp_path / "text.txt").write_text(TEXTS[0])
    status, said = precast("eval", plan, "--model", model, "--text", "text.txt")
    assert status == 0 and "KLD" in said

    (tmp_path / "tokenizer.json").write_bytes(Plan(plan).tokenizer_files()["tokenizer.json"])
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "Reused the graph, the weights and the kernels" in precast("compile", model)[1]
    assert Tokenizer(Plan(plan).tokenizer_files()).chat_template.source == "{{ messages[0].content }}"
    assert precast("check", plan)[0] == 0
    rewrite("mixed", tmp_path / model, {"llama.rope.freq_base": 100.0})
    status, said = precast("check", plan)
    assert status == 1 and "mixed.gguf changed" in said


def test_a_model_is_found_in_a_folder_in_parts_or_without_a_suffix(tmp_path):
    expected, folder = snapshot(export_model(FOLDER / "qwen3.gguf", tmp_path / "out").parent), tmp_path / "parts"
    folder.mkdir()
    (folder / "mmproj-f16.gguf").touch()
    for i in range(2):
        part = folder / f"q-{i + 1:05}-of-00002.gguf"
        rewrite("qwen3", part, {"split.count": 2}, tensors=lambda all, i=i: dict(list(all.items())[i::2]))
    for model in (folder, part, shutil.copy(FOLDER / "qwen3.gguf", tmp_path / "sha256-0a1b")):
        assert snapshot(export_model(model, tmp_path / "out").parent) == expected
    alone = part.rename(folder / "alone.gguf")
    for model, cause in ((alone, "one of 2 parts"), (folder, "several GGUF files")):
        with pytest.raises(ModelError, match=cause):
            export_model(model, tmp_path / "out")
    with pytest.raises(ModelError, match=r"00002-of-00002\.gguf is missing"):
        export_model(folder / "q-00001-of-00002.gguf", tmp_path / "out")


def test_the_header_is_read_as_the_gguf_package_reads_it():
    header, (reader, metadata) = read_header(local_source(FOLDER / "phi3.gguf", None).folder), read("phi3")
    assert header.metadata == metadata
    places = {name: (tensor.offset, tensor.nbytes) for name, tensor in header.tensors.items()}
    assert places == {tensor.name: (tensor.data_offset, tensor.n_bytes) for tensor in reader.tensors}


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS, "mistral", "gemma2", "phi3"])
def test_text_is_cut_as_llama_cpp_cuts_it(name, tmp_path):
    changes = {"tokenizer.ggml.pre": name}
    tokenizer = tokenizer_of(
        rewrite("llama", tmp_path / "a.gguf", changes) if name in PRE_TOKENIZERS else FOLDER / f"{name}.gguf"
    )
    assert [tokenizer.encode(text) for text in TEXTS] == json.loads((FOLDER / "token_ids.json").read_text())[name]
    assert all(tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text for text in TEXTS[:2])


def test_the_template_the_end_tokens_and_the_sampling_come_from_the_file(tmp_path):
    changes = {"tokenizer.chat_template.tool_use": "tools", "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    tokenizer = tokenizer_of(rewrite("mistral", tmp_path / "a.gguf", changes))
    messages = [{"role": "user", "content": "Hi"}]
    assert tokenizer.chat_template.render(messages) == "<s>[user]Hi<|end|>"
    assert tokenizer.chat_template.render(messages, tools=[{}]) == "tools"
    assert tokenizer.end_tokens == set(map(tokenizer.token_id, ["</s>", "<|end|>", "<|endoftext|>"]))
    assert tokenizer.defaults == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"pre": "novel"}, "pre-tokenizer 'novel'"), ({"pre": None}, "no name for its"), ({"model": "t5"}, "kind 't5'")],
)
def test_an_unknown_tokenizer_is_refused_until_its_own_file_is_beside_it(changes, cause, tmp_path):
    path = rewrite("llama", tmp_path / "a.gguf", {f"tokenizer.ggml.{key}": x for key, x in changes.items()})
    other, own = (read_tokenizer_files(local_source(FOLDER / x, None).folder) for x in ("phi3.gguf", "llama.gguf"))
    with pytest.raises(ModelError, match=f"{cause}.*tokenizer.json beside it"):
        tokenizer_of(path)
    (tmp_path / "tokenizer.json").write_bytes(other["tokenizer.json"])
    with pytest.raises(ModelError, match="another vocabulary"):
        tokenizer_of(path)
    (tmp_path / "tokenizer.json").write_bytes(own["tokenizer.json"])
    assert read_tokenizer_files(local_source(path, None).folder) == own


def test_another_models_files_in_the_same_folder_are_ignored(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "downloads")
    (folder / "chat_template.jinja").write_text("other")
    paths = (FOLDER / "mistral.gguf", shutil.copy(FOLDER / "mistral.gguf", folder))
    alone, among_others = (read_tokenizer_files(local_source(path, None).folder) for path in paths)
    assert alone == among_others


DAMAGE = {
    "git lfs pull": lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "not a GGUF file": lambda _: b"<!DOCTYPE html>",
    "does not start with": lambda _: b"",
    "cut short or damaged in its header": lambda content: content[:3000],
    "cut short: it has": lambda content: content[:-100],
    "damaged in its header": lambda content: content[:24] + b"\xff" * 8 + content[32:],
    "version 1 GGUF": lambda content: b"GGUF\1\0\0\0" + content[8:],
    "big-endian": lambda content: b"GGUF\0\0\0\3" + content[8:],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_gets_its_own_remedy(cause, tmp_path):
    (tmp_path / "a.gguf").write_bytes(DAMAGE[cause]((FOLDER / "llama.gguf").read_bytes()))
    with pytest.raises(ModelError, match=cause):
        compile_model(tmp_path / "a.gguf", tmp_path / "plan")


REFUSED = {
    "architecture 'mamba'": ({"general.architecture": "mamba"}, None),
    "type 'adapter'": ({"general.type": "adapter"}, None),
    "no weights": ({}, lambda _: {}),
    "attention.clamp_kqv": ({"llama.attention.clamp_kqv": 8.0}, None),
    "attention.causal": ({"llama.attention.causal": False}, None),
    "rope.dimension_count": ({"llama.rope.dimension_count": 4}, None),
    "no block_count": ({"llama.block_count": None}, None),
    "no tensor model.layers.1": ({"llama.block_count": 2}, None),
    "where its metadata implies": ({"llama.feed_forward_length": 64}, None),
    "attn_sinks": ({}, lambda all: all | {"blk.0.attn_sinks.weight": all["output_norm.weight"]}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_implemented_is_refused_by_name(cause, tmp_path):
    changes, tensors = REFUSED[cause]
    with pytest.raises(ModelError, match=cause):
        read_model(local_source(rewrite("llama", tmp_path / "a.gguf", changes, tensors=tensors), None))
