"""Checkpoints as other tools save them: with tensors to spare, or under other names."""

import families
import numpy as np
import pytest
import safetensors.numpy
import tiny
from oracles import divergence, onnx_logits, saved

from precast.compiler import export_model
from precast.compiler.frontend.checkpoint.checkpoint import read_safetensors
from precast.runtime import ModelError

ATTENTION = "model.layers.0.self_attn"


def exported_logits(folder):
    return onnx_logits(export_model(folder, folder.with_name("onnx")), tiny.TOKENS)


@pytest.mark.parametrize(
    "spare",
    [
        {f"{ATTENTION}.rotary_emb.{name}_cached": np.ones((8, 12), np.float32) for name in ("cos", "sin")},
        {"v_head.summary.weight": np.ones((1, 72), np.float32), "v_head.summary.bias": np.ones(1, np.float32)},
        {f"{ATTENTION}.o_proj.bias": np.zeros(72, np.float16)},
    ],
)
def test_tensors_that_cannot_change_the_logits_are_left_out(spare, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", weights=tiny.tensors(tiny.LLAMA) | spare)
    assert divergence(saved("tiny")["plain"], exported_logits(folder)).max() < 1e-5


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (f"{ATTENTION}.o_proj.bias", np.eye(1, 72, 70, np.float32)[0]),
        (f"{ATTENTION}.o_proj.bias", np.full(72, np.nan, np.float32)),
        (f"{ATTENTION}.q_norm.weight", np.zeros(12, np.float32)),
        (f"{ATTENTION}.v_head.weight", np.ones(12, np.float32)),
    ],
)
def test_a_spare_tensor_that_could_change_the_logits_is_refused(name, values, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", weights=tiny.tensors(tiny.LLAMA) | {name: values})
    with pytest.raises(ModelError, match=name):
        export_model(folder, tmp_path / "onnx")


@pytest.mark.parametrize(
    ("family", "embedding"), [("gemma2", "model.embed_tokens.weight"), ("gpt2", "transformer.wte.weight")]
)
def test_tied_weights_may_be_stored_only_as_the_head(family, embedding, tmp_path):
    weights = families.tensors(family)
    weights["lm_head.weight"] = weights.pop(embedding)
    logits = exported_logits(families.write_checkpoint(tmp_path / "model", family, weights))
    assert divergence(families.reference(family)["logits"], logits[families.POSITIONS]).max() < 1e-4


def test_an_untied_head_does_not_stand_in_for_the_embedding(tmp_path):
    weights = tiny.tensors(tiny.LLAMA)
    del weights["model.embed_tokens.weight"]
    with pytest.raises(ModelError, match=r"no tensor model\.embed_tokens"):
        export_model(tiny.write_checkpoint(tmp_path / "model", weights=weights), tmp_path / "onnx")


def test_each_tensor_is_found_where_the_safetensors_library_put_it(tmp_path):
    random = np.random.default_rng(0)
    kinds = [np.float32, np.int8, np.float16, np.int64, bool]
    shapes = [(3, 5), (), (0, 4), (7,), (1, 1, 9), (2,)]
    arrays = {f"t{i}": random.integers(0, 99, shapes[i % 6]).astype(kinds[i % 5]) for i in range(30)}
    safetensors.numpy.save_file(arrays, tmp_path / "a", metadata={"format": "pt"})
    found = {name: tensor.read() for name, tensor in read_safetensors(tmp_path / "a").items()}
    assert found.keys() == arrays.keys()
    assert all(
        found[name].dtype == array.dtype and np.array_equal(found[name], array) for name, array in arrays.items()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: b"", "cut short or is not a safetensors"),
        (lambda content: content[:20], "cut short or is not a safetensors"),
        (lambda content: content[:-1], "cut short or is not a safetensors"),
        (lambda content: content + b"\0", "cut short or is not a safetensors"),
        (lambda content: content.replace(b"F32", b"U32"), "w in .* is stored as U32"),
    ],
)
def test_a_file_that_its_header_does_not_describe_is_refused(change, message, tmp_path):
    (tmp_path / "a").write_bytes(change(safetensors.numpy.save({"w": np.ones(4, np.float32)})))
    with pytest.raises(ModelError, match=message):
        read_safetensors(tmp_path / "a")
