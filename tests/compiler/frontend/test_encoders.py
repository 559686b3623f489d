"""Models that embed, rerank or classify, as graphs, against sentence-transformers and transformers."""

import json
import shutil

import encoders
import numpy as np
import onnx_ir as ir
import pytest
import tiny
from safetensors.numpy import load_file, save_file

from precast.compiler import export_model
from precast.compiler.graph.fold import run_node
from precast.runtime import ModelError


def assert_matches(model, name, tmp_path):
    found = encoders.graph_outputs(export_model(model, tmp_path / "exported"))
    np.testing.assert_allclose(found, encoders.expected(name), atol=2e-5)


@pytest.mark.parametrize("name", encoders.MODELS)
def test_a_checkpoint_gives_the_references_rows(name, encoder, tmp_path):
    assert_matches(encoder(name), name, tmp_path)


@pytest.mark.parametrize("name", encoders.EXPORTED)
def test_another_exporters_graph_gives_the_references_rows(name, tmp_path):
    folder = encoders.write_exported(tmp_path / "model", name)
    assert_matches(folder / "onnx/model.onnx" if name == "bert" else folder, name, tmp_path)


def test_an_export_is_read_back_without_the_files_that_it_came_from(encoder, tmp_path):
    assert_matches(export_model(encoder("bert"), tmp_path / "first"), "bert", tmp_path)


def test_the_oldest_names_of_norms_and_the_buffer_of_positions_are_read(encoder, tmp_path):
    folder = shutil.copytree(encoder("bert"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors") | {"embeddings.position_ids": np.arange(160)[None]}
    old = {x.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): y for x, y in tensors.items()}
    save_file({f"bert.{name}": tensor for name, tensor in old.items()}, folder / "model.safetensors")
    assert_matches(folder, "bert", tmp_path)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification.*BertModel"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "pools by weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "pools by mean and cls"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "torch.nn.Mish"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("2_Dense/config.json", {"in_features": 8}, "takes 8 features and is given 40"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "'message'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "title"}, "'title' is not among"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(file, changes, message, encoder, tmp_path):
    folder = shutil.copytree(encoder("bert"), tmp_path / "model")
    tiny.edit_json(folder / file, **changes)
    with pytest.raises(ModelError, match=message):
        export_model(folder, tmp_path / "out")


def test_an_unknown_module_and_a_decoder_with_no_pooling_are_refused(encoder, tmp_path):
    folder = shutil.copytree(encoder("qwen3"), tmp_path / "model")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "sentence_transformers.models.LSTM"}]))
    with pytest.raises(ModelError, match="module 3 is LSTM"):
        export_model(folder, tmp_path / "out")
    (folder / "modules.json").unlink()
    with pytest.raises(ModelError, match=r"Qwen3Model.*needs its modules\.json"):
        export_model(folder, tmp_path / "out")


def test_a_node_is_evaluated_as_its_graphs_opset_defines_it():
    """Older exports, such as most of those for transformers.js, give axes as attributes."""
    x = ir.val("x")
    node = ir.node("Unsqueeze", [x], {"axes": [1]})
    ir.Graph([x], node.outputs, nodes=[node], opset_imports={"": 11})
    assert run_node(node, {x: np.zeros(3)})[0].shape == (3, 1)
