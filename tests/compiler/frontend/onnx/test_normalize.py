"""Other exporters' graphs become canonical ones that compute the same, or are refused with a remedy."""

import json
from dataclasses import replace

import edits
import exported
import numpy as np
import onnx
import pytest
import tiny
from harness import plan_logits
from large import large_only
from onnx import helper, numpy_helper
from oracles import divergence, onnx_logits

from precast.compiler import compile_model, export_model
from precast.compiler.frontend import model
from precast.compiler.frontend.onnx import attention, foreign, rotary
from precast.compiler.lower.program import read_program
from precast.compiler.progress import Progress
from precast.compiler.source.find import find_source
from precast.runtime import ModelError, OptionError
from precast.runtime.plan.folder import Plan
from precast.targets import ops

TOKENS = tiny.TOKENS[:100]  # past the windows of 40, and llama3's original length of 64
FIVE_CALLS = "Embed Linear Attend Linear Linear Linear Linear Attend GatherRows GatherRows Linear Linear Linear Linear"


@pytest.fixture
def unpack(tmp_path):
    return lambda name, edit=None: exported.unpack(name, tmp_path / name, edit)


def read(path, max_context=None, display=None):
    source = find_source(path, None, vet=None, progress=False)
    read = model.read_model(source, max_context, display)
    return read_program(read.graph, read.max_context)


def formats(program):
    return [x.format.name for x in program.constants if isinstance(x, ops.MatrixOperand)]


def nodes(graph, op_type):
    return [node for node in graph.node if node.op_type == op_type]


def change_initializer(graph, name, change):
    tensor = next(tensor for tensor in graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), name))


def rewritten_divergence(path):
    expected = exported.original_logits(path, TOKENS)
    actual = onnx_logits(export_model(path, path.parent / "canonical"), TOKENS)
    return divergence(expected, actual[-len(expected) :]).max()


@pytest.mark.parametrize("name", exported.DECODERS)
def test_the_rewrite_matches_onnx_runtime_on_the_file_and_needs_only_tuned_kernels(name, unpack):
    path = unpack(name)
    rounds = any(word in name for word in ("fp16", "cuda", "zeros"))
    assert rewritten_divergence(path) < (1e-4 if rounds else 1e-9)
    program = read(path.parent / "canonical")
    calls = " ".join(type(op).__name__ for op in program.calls)
    assert "Generic" not in calls and "Rotate" not in calls
    if not any(word in name for word in ("gemma", "gpt2", "qwen3")):  # these have norms of their own
        assert calls.replace(" Sinusoid Sinusoid", "") == FIVE_CALLS
    assert ("Sinusoid" in calls) == ("genai" not in name and "gpt2" not in name)  # the builder's files hold tables
    windows = [39, None] if "gemma" in name else [39, 39] if name == "optimum-mistral" else [None, None]
    assert [op.window for op in program.attentions] == windows


@pytest.mark.parametrize("name", ["optimum-llama", pytest.param("genai-llama-int4", marks=large_only)])
def test_the_plan_matches_onnx_runtime_on_the_file(name, unpack, tmp_path):
    path = unpack(name)
    plan = compile_model(path, tmp_path / "plan", quant="none")
    difference = divergence(exported.original_logits(path, TOKENS), plan_logits(plan, TOKENS))
    assert difference.mean() < (1e-3 if "int4" in name else 1e-6)
    assert Plan(plan).manifest.max_context == exported.CONTEXT


def test_operators_that_the_sample_files_lack_are_rewritten_too(tiny_onnx, tmp_path):
    def rare(op, x):
        ours = {"domain": "com.microsoft"}
        first, second = op("Split", op("QuickGelu", x, alpha=1.3, **ours), axis=-1, num_outputs=2, outputs=2)
        joined = op("Concat", op("Tanh", second), op("Sub", first, op("ReduceMax", x, [-1])), axis=2)
        return op("SkipLayerNormalization", joined, x, *np.linspace(0.5, 2, 3 * 72).reshape(3, 72), **ours)

    def neighbours(op, x):
        """Rope of interleaved pairs, in primitive nodes."""
        heads = op("Reshape", x, [0, 0, -1, 12])
        even, odd = op("Split", op("Reshape", heads, [0, 0, -1, 6, 2]), axis=-1, num_outputs=2, outputs=2)
        swapped = op("Reshape", op("Concat", op("Neg", odd), even, axis=-1), [0, 0, -1, 12])
        angles = op("Mul", op("Cast", op("Unsqueeze", "position_ids", [2, 3]), to=1), np.linspace(0, 1, 6).repeat(2))
        turned = op("Add", op("Mul", op("Sin", angles), swapped), op("Mul", heads, op("Cos", angles)))
        return op("Reshape", op("Add", turned, op("Sin", angles)), [0, 0, -1])

    edit = edits.Editor(tiny_onnx(), tmp_path / "onnx")
    edits.change_attributes(edit)
    edits.normalize_each_head(edit)
    edit.rewire("model.layers.1.mlp.gate_proj", 0, rare)
    edit.rewire("model.layers.1.self_attn", 0, neighbours)
    edit.model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    edit.graph.input.append(helper.make_tensor_value_info("attention_mask", onnx.TensorProto.INT64, ["batch", "total"]))
    assert rewritten_divergence(edit.save()) < 1e-9
    assert len(nodes(onnx.load(tmp_path / "onnx/canonical/model.onnx").graph, "RotaryEmbedding")) == 5


def test_a_tied_head_is_held_once_and_widened_weights_are_narrowed_again(unpack):
    programs = [read(unpack(f"{exporter}-llama")) for exporter in ("optimum", "dynamo", "torchscript", "genai")]
    assert [formats(program) for program in programs] == [["bfloat16"] * 15] * 4


def test_weights_that_sixteen_bits_cannot_hold_stay_float32_and_a_head_that_differs_is_kept(unpack):
    def edit(graph):
        head = nodes(graph, "MatMul")[-1].input[1]
        change_initializer(graph, head, lambda weights: weights * np.float32(1.00001))

    assert formats(read(unpack("torchscript-llama", edit))) == ["bfloat16"] * 15 + ["float32"]


@pytest.mark.parametrize(("factor", "exact"), [(2.0**-18, True), (1.0003, False)])
def test_scales_are_kept_exactly_where_they_can_be_and_else_the_error_is_stated(factor, exact, unpack):
    def edit(graph):
        down = nodes(graph, "MatMulNBits")[4]
        change_initializer(graph, down.input[2], lambda scales: scales * np.float32(factor))

    program = read(path := unpack("genai-llama-int8", edit), display=(display := Progress(visible=False)))
    assert formats(program).count("int8-g32") == 15
    assert any("1 of 15" in note and "by up to 0.03%" in note for note in display.notes) != exact
    assert rewritten_divergence(path) < (1e-9 if exact else 1e-5)


def test_blocks_that_no_kernel_reads_keep_their_values_in_float32(unpack):
    def edit(graph):
        down = nodes(graph, "MatMulNBits")[4]
        next(x for x in down.attribute if x.name == "block_size").i = 16
        change_initializer(graph, down.input[1], lambda codes: codes.reshape(64, 4, 8))
        change_initializer(graph, down.input[2], lambda x: x.reshape(64, 2).repeat(2, 1) * np.float32([1, 2, 3, 4]))
        graph.ClearField("value_info")

    assert formats(read(path := unpack("genai-llama-int4", edit))).count("float32") == 1
    assert rewritten_divergence(path) < 1e-9


def test_an_attribute_that_no_rule_reads_is_caught_by_the_comparison_even_with_no_eval(unpack, tmp_path):
    def edit(graph):
        nodes(graph, "GroupQueryAttention")[1].attribute.append(helper.make_attribute("smooth_softmax", 1))

    with pytest.raises(ModelError, match="misread"):
        compile_model(unpack("genai-llama", edit), tmp_path / "plan", evaluate=False)
    assert not (tmp_path / "plan").exists()


@pytest.mark.parametrize("misread", [4094, 4096, -1])
def test_the_comparison_catches_a_long_window_that_is_off_by_one_or_missed(misread, unpack, monkeypatch):
    def edit(graph):
        for tensor in graph.initializer:
            if tensor.dims == [] and numpy_helper.to_array(tensor) == 40:
                change_initializer(graph, tensor.name, lambda _: np.array(4096))

    (path := unpack("dynamo-gemma2-eager", edit)).with_name("config.json").write_text('{"n_positions": 8192}')
    assert [op.window for op in read(path).attentions] == [4095, None]
    read_masks = attention._read_masks

    def read_wrongly(*arguments):
        scoring = read_masks(*arguments)
        return replace(scoring, window=misread if scoring.window > 0 else -1)

    monkeypatch.setattr(attention, "_read_masks", read_wrongly)
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(path.parent / "cache"))
    with pytest.raises(ModelError, match="misread"):
        read(path)


def test_the_comparison_catches_rope_that_is_wrong_only_far_along(unpack, monkeypatch):
    def stop_turning(*arguments):
        return cached_table(*arguments)[np.minimum(np.arange(exported.CONTEXT), 200)]

    path, cached_table = unpack("genai-llama"), rotary.cached_table
    monkeypatch.setattr(attention, "cached_table", stop_turning)
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(path.parent / "cache"))
    with pytest.raises(ModelError, match="misread"):
        read(path)


def test_a_build_normalizes_once_and_the_comparison_is_cached_and_spares_canonical_graphs(
    unpack, tiny_onnx, tmp_path, monkeypatch
):
    calls = []
    for name in ("_rewrite", "measure_difference"):
        real = getattr(foreign, name)
        monkeypatch.setattr(foreign, name, lambda *given, name=name, real=real: calls.append(name) or real(*given))
    path = unpack("dynamo-llama")
    path.with_name("config.json").write_text('{"max_position_embeddings": 256, "unlike": "other tests"}')
    compile_model(path, tmp_path / "plan", quant="none")
    assert calls == ["_rewrite", "measure_difference"]
    read(path), read(tiny_onnx())
    assert calls[2:] == ["_rewrite"]


def test_rope_that_changes_with_the_length_works_up_to_that_length(unpack):
    def edit(graph):
        def branch(name, factor):
            tables = {x.name: numpy_helper.to_array(x) for x in graph.initializer if x.name.endswith("_cache")}
            values = {f"{name}.{x}": numpy_helper.from_array(tables[x] * np.float32(factor)) for x in sorted(tables)}
            constants = [helper.make_node("Constant", [], [x], value=tensor) for x, tensor in values.items()]
            return helper.make_graph(constants, name, [], [*map(helper.make_empty_tensor_value_info, values)])

        attentions = nodes(graph, "GroupQueryAttention")
        graph.initializer.append(numpy_helper.from_array(np.array(128, np.int32), "switch"))
        branches = {"then_branch": branch("long", 1.2), "else_branch": branch("short", 1)}
        graph.node.append(helper.make_node("Greater", [attentions[0].input[6], "switch"], ["is_long"]))
        graph.node.append(helper.make_node("If", ["is_long"], ["cos", "sin"], **branches))
        for node in attentions:
            node.input[7:9] = ["cos", "sin"]

    with pytest.raises(ModelError, match=r"longrope.*--max-context"):
        read(path := unpack("genai-llama", edit))
    assert len(read(path, 128).attentions) == 2


def test_the_context_comes_from_the_config_or_from_the_user(unpack):
    path = unpack("dynamo-llama")
    with pytest.raises(OptionError, match="256 positions"):
        read(path, 257)
    path.with_name("config.json").unlink()
    with pytest.raises(OptionError, match=r"config\.json.*--max-context"):
        read(path)
    assert model.read_model(find_source(path, None, vet=None, progress=False), 300).max_context == 300
    assert read(path, 300).attentions[0].key_rotary.pairs == 8


def replace_sigmoid(op_type, *inputs, **attributes):
    def edit(graph):
        node = nodes(graph, "Sigmoid")[1]
        node.CopyFrom(helper.make_node(op_type, [*node.input, *inputs], node.output, "the_node", **attributes))
        graph.initializer.append(numpy_helper.from_array(np.array([1]), "one"))
        graph.initializer.append(numpy_helper.from_array(np.array([-1]), "last"))

    return edit


def rename_input(old, new):
    def edit(graph):
        next(value for value in graph.input if value.name == old).name = new
        for node in graph.node:
            node.input[:] = [new if name == old else name for name in node.input]

    return edit


def fix_length(graph):
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = 7


def bias_scores(graph):
    for tensor in graph.initializer:
        if tensor.dims == [] and tensor.data_type == onnx.TensorProto.FLOAT and numpy_helper.to_array(tensor) < -1e30:
            change_initializer(graph, tensor.name, lambda _: np.array(-1, np.float32))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("optimum-encoder", None, "neither its hidden states nor one row for each text"),
        ("optimum-no-cache", None, "no inputs for past.*text-generation-with-past"),
        ("optimum-no-cache", fix_length, "no inputs for past"),
        ("dynamo-llama", fix_length, "input_ids has a fixed length of 7.*dynamic"),
        ("dynamo-llama", replace_sigmoid("Mish"), "Mish node 'the_node': there is no rule"),
        ("dynamo-llama", replace_sigmoid("Odd", domain="com.example"), "com.example.Odd node 'the_node': there is no"),
        ("dynamo-llama", replace_sigmoid("ReduceMean", "one"), "ReduceMean node 'the_node'.*last axis"),
        ("dynamo-llama", replace_sigmoid("Gather", "last", axis=1), "Mul node.*across tokens"),
        ("dynamo-llama", rename_input("input_ids", "x"), "no input_ids.*input_names"),
        ("dynamo-llama", rename_input("input_ids", "inputs_embeds"), "takes embeddings"),
        ("dynamo-llama", rename_input("position_ids", "places"), "what to give the graph's input places"),
        ("dynamo-gemma2-eager", bias_scores, "bias, such as ALiBi"),
    ],
)
def test_a_graph_that_is_no_use_gets_its_own_remedy(name, edit, message, unpack, tmp_path):
    with pytest.raises(ModelError, match=message):
        compile_model(unpack(name, edit), tmp_path / "plan")


@pytest.mark.parametrize("file", ["model.onnx", "model.onnx.data"])
def test_a_git_lfs_pointer_is_named(file, unpack, tmp_path):
    (path := unpack("genai-llama")).with_name(file).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=f"{file} is a Git LFS pointer.*git lfs pull"):
        compile_model(path, tmp_path / "plan")


def test_a_missing_tokenizer_is_found_before_the_graph_is_read(unpack, tmp_path):
    (path := unpack("genai-llama")).with_name("tokenizer.json").unlink()
    path.write_bytes(b"reading this would give another error")
    with pytest.raises(ModelError, match=r"no tokenizer\.json.*save_pretrained"):
        compile_model(path, tmp_path / "plan")


@pytest.mark.parametrize("place", ["initializer", "attribute", "branch"])
@pytest.mark.parametrize("absolute", [False, True])
def test_external_data_outside_the_folder_is_refused_wherever_it_is_named(place, absolute, unpack, tmp_path):
    (outside := tmp_path / "outside.data").write_bytes(bytes(4))
    tensor = onnx.TensorProto(name="far", data_type=onnx.TensorProto.FLOAT, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=str(outside) if absolute else "../outside.data")
    proto = onnx.load(path := unpack("genai-llama"))
    if place == "initializer":
        proto.graph.initializer.append(tensor)
    elif place == "attribute":
        proto.graph.node.append(helper.make_node("Constant", [], ["far"], value=tensor))
    else:
        branch = helper.make_graph([], "branch", [], [helper.make_empty_tensor_value_info("far")], [tensor])
        proto.graph.node.append(helper.make_node("If", ["input_ids"], ["y"], then_branch=branch, else_branch=branch))
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match=r"outside\.data', outside"):
        compile_model(path, tmp_path / "plan")


def test_the_builders_end_tokens_are_kept(unpack, tmp_path):
    path = unpack(next(name for name in exported.DECODERS if name.startswith("genai")))
    for name in ("config.json", "generation_config.json"):
        (path.parent / name).unlink(missing_ok=True)
    (path.parent / "genai_config.json").write_text('{"model": {"context_length": 128, "eos_token_id": [5, 7]}}')
    export_model(path, tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [5, 7]
