"""Each block type that a plan keeps, on random bytes, against the gguf package's dequantization."""

import gguf
import numpy as np
import onnx_ir as ir
import pytest
from gguf_files import TOKENS, rewrite
from harness import plan_logits
from oracles import divergence, onnx_logits

from precast.compiler import compile_model, export_model
from precast.compiler.frontend.gguf.tensor import EXACT_TYPES, GgufTensor
from precast.compiler.graph.fold import evaluate
from precast.compiler.graph.foreign_weights import convert
from precast.compiler.graph.onnx_file import tensor_of
from precast.compiler.graph.weights import find_initializers, write_weight
from precast.compiler.plan.restore import restore_graph
from precast.quantize.constants import read_constant
from precast.quantize.formats import FORMAT_LABEL
from precast.quantize.session import Session
from precast.runtime import ModelError
from precast.runtime.plan.folder import Plan
from precast.targets.layout.panels import PanelLayout
from precast.targets.ops import MatrixOperand

Type = gguf.GGMLQuantizationType
HALVES = {Type.Q2_K: (80, 82), Type.Q3_K: (108,), Type.Q6_K: (208,), Type.MXFP4: (), Type.NVFP4: ()}
HALVES |= dict.fromkeys((Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K), (0, 2))  # where a block has float16 numbers


def random_blocks(kind, shape, random):
    """Any bits but a NaN's, with scales that make the values about 0.05."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = blocks[:, 0] % 4 + 120
    if kind == Type.NVFP4:
        blocks[:, :4] &= 0x7F
    scales = {start: random.normal(size=(len(blocks), 1)) for start in HALVES.get(kind, (0,))}
    for _ in range(2):
        for start, numbers in scales.items():
            blocks[:, start : start + 2] = numbers.astype(np.float16).view(np.uint8)
        spread = gguf.dequantize(blocks, kind).std()
        scales = {start: numbers * 0.05 / spread for start, numbers in scales.items()}
    return blocks.reshape(*shape[:-1], -1)


def random_weight(kind, folder):
    """A weight whose rows are interleaved in heads of 8, and its values."""
    blocks = random_blocks(kind, (32, 512), np.random.default_rng(kind))
    (folder / "tensor").write_bytes(blocks)
    tensor = GgufTensor(folder / "tensor", 0, ir.DataType.FLOAT, (32, 512), kind, interleaved_head=8)
    values = gguf.dequantize(blocks, kind).reshape(4, 4, 2, 512).swapaxes(1, 2).reshape(32, 512)
    return convert("w", tensor.as_weight(), scale_each_output=False).weight, values


def in_graph(weight, transposed=True):
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 25})
    return graph, write_weight(graph, "w", weight, transposed=transposed)


@pytest.mark.parametrize("kind", EXACT_TYPES, ids=lambda kind: kind.name)
def test_a_type_keeps_its_values_in_the_graph_and_about_its_size_in_a_plan(kind, tmp_path):
    weight, values = random_weight(kind, tmp_path)
    assert np.array_equal(weight.dequantize(), values)
    for transposed in (False, True):
        graph, value = in_graph(weight, transposed)
        tensors = [ir.serde.serialize_tensor(tensor_of(x)) for x in graph.initializers.values()]
        session = Session(
            list(map(ir.serde.serialize_node, graph)), {}, [value.name], {"": 25}, 1, initializers=tensors
        )
        for widened in (*session.run({}), read_constant(value, {}), evaluate(value)):
            assert np.array_equal(widened.T if transposed else widened, values)
        found = find_initializers(value, transposed).load()
        assert found.format == weight.format and np.array_equal(found.dequantize(), values)
    packed = PanelLayout().pack(MatrixOperand("w", weight.format, 32, 512), found)
    assert sum(x.nbytes for x in packed) <= 1.05 * (tmp_path / "tensor").stat().st_size


@pytest.mark.parametrize(
    "edit",
    [
        lambda graph: setattr(graph.node("w.lowered"), "op_type", "Add"),
        lambda graph: graph.node("w.ones").attributes.add(ir.AttrTensor("value", ir.Tensor(np.int8([2])))),
        lambda graph: graph.node("w.run_mins").attributes.add(ir.AttrInt64("block_size", 9)),
        lambda graph: graph.node("w.wide_scales").attributes.add(ir.AttrInt64("to", ir.DataType.BFLOAT16)),
        lambda graph: (
            graph.node("w.dequantized").resize_inputs(3)
            or graph.node("w.dequantized").replace_input_with(2, graph.initializers["w.steps"])
        ),
        lambda graph: graph.node("w.dequantized").metadata_props.pop(FORMAT_LABEL),
    ],
)
def test_edited_nodes_are_not_taken_for_the_format(edit, tmp_path):
    graph, value = in_graph(random_weight(Type.Q4_K, tmp_path)[0])
    edit(graph)
    assert find_initializers(value, transposed=True) is None


def test_a_code_that_the_planes_cannot_hold_is_refused(tmp_path):
    weight = random_weight(Type.Q5_0, tmp_path)[0].load()
    weight.codes()[3, 5] = 16
    with pytest.raises(ModelError, match="codes outside -16 to 15"):
        PanelLayout().pack(MatrixOperand("w", weight.format, 32, 512), weight)


def write_moe(path, *, as_floats):
    """Three experts. NVFP4's scales are tensors of their own, as llama.cpp's converter writes them."""
    random = np.random.default_rng(0)
    kinds = {"token_embd": (Type.Q3_K, (352, 256)), "blk.0.attn_k": (Type.NVFP4, (16, 256))}
    for part, kind in (("gate", Type.IQ4_XS), ("up", Type.Q4_K), ("down", Type.NVFP4)):
        kinds[f"blk.0.ffn_{part}_exps"] = kind, (3, 256, 256)

    def edit(tensors):
        tensors = {name: x for name, x in tensors.items() if "norm" in name or "ffn" not in name}
        tensors["blk.0.ffn_gate_inp.weight"] = random.normal(size=(3, 256)).astype("f4"), Type.F32
        for name, (kind, shape) in kinds.items():
            blocks = random_blocks(kind, shape, random)
            scales = np.float32([1e-4, 2e-4, 3e-4][: 3 if "exps" in name else 1] if kind == Type.NVFP4 else [1])
            values = (gguf.dequantize(blocks, kind).reshape(len(scales), -1) * scales[:, None]).reshape(shape)
            tensors[f"{name}.weight"] = (values, Type.F32) if as_floats else (blocks, kind)
            if kind == Type.NVFP4 and not as_floats:
                tensors |= {f"{name}.{part}": (scales, Type.F32) for part in ("scale", "input_scale")}
        return tensors

    sizes = {"llama.expert_count": 3, "llama.expert_used_count": 2, "llama.feed_forward_length": 256}
    return rewrite("mixed", path, sizes, tensors=edit)


def test_experts_and_tables_keep_their_types_through_a_plan_and_back(tmp_path):
    floats = export_model(write_moe(tmp_path / "floats.gguf", as_floats=True), tmp_path / "floats")
    expected = onnx_logits(floats, TOKENS)
    model = write_moe(tmp_path / "moe.gguf", as_floats=False)
    exported = export_model(model, tmp_path / "onnx")
    assert divergence(expected, onnx_logits(exported, TOKENS)).max() < 1e-8
    plan = Plan(compile_model(exported, tmp_path / "plan"))
    formats = [x.format for x in plan.manifest.layouts["panels"].weights if x.packed]
    assert formats[0] == "q3_k" and formats[-3:] == ["iq4_xs", "q4_k", "nvfp4"]
    assert divergence(expected, plan_logits(plan.path, TOKENS)).mean() < 5e-3 and plan.report.quality.kld < 5e-3
    original = ir.load(exported).graph.initializers
    for name, value in restore_graph(plan).graph.initializers.items():
        assert tensor_of(value).tobytes() == tensor_of(original[name]).tobytes()
