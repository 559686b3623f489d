"""What real files of the hybrid architectures have, and the converter's tiny ones do not."""

import numpy as np
import pytest
from gguf_files import FOLDER, POSITIONS, TOKENS, rewrite
from oracles import divergence, onnx_logits

from precast.compiler import export_model
from precast.runtime import ModelError


def error(name, path):
    logits = onnx_logits(export_model(path, path.with_name("onnx")), TOKENS)[POSITIONS]
    return divergence(np.load(FOLDER / f"{name}.npy"), logits).max()


def test_a_last_block_that_predicts_further_tokens_is_left_out(tmp_path):
    def with_block(tensors):
        last = {name.replace("blk.1.", "blk.2."): x for name, x in tensors.items() if name.startswith("blk.1.")}
        return tensors | last | {"blk.2.nextn.enorm.weight": tensors["output_norm.weight"]}

    changes = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
    changes = {f"qwen35.{key}": value for key, value in changes.items()}
    assert error("qwen35", rewrite("qwen35", tmp_path / "a.gguf", changes, tensors=with_block)) < 1e-8


def test_an_early_qwen3_next_has_one_projection_and_lists_no_layers(tmp_path):
    def fused(tensors):
        (qkv, kind), (z, _) = (tensors.pop(f"blk.0.{name}.weight") for name in ("attn_qkv", "attn_gate"))
        by_key_head = [part.reshape(2, -1, z.shape[1]) for part in (*np.split(qkv, [16, 32]), z)]
        return tensors | {"blk.0.ssm_in.weight": (np.concatenate(by_key_head, axis=1).reshape(-1, z.shape[1]), kind)}

    changes = {"qwen3next.attention.recurrent_layers": None, "qwen3next.full_attention_interval": 2}
    assert error("qwen3next", rewrite("qwen3next", tmp_path / "a.gguf", changes, tensors=fused)) < 1e-8


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("lfm2", "attention.head_count_kv", [1, 2]),
        ("lfm2moe", "expert_gating_func", 1),
        ("qwen35", "nextn_predict_layers", 2),
        ("qwen35", "ssm.inner_size", 33),
        ("granitehybrid", "ssm.inner_size", 65),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(name, key, value, tmp_path):
    with pytest.raises(ModelError, match=key):
        export_model(rewrite(name, tmp_path / "a.gguf", {f"{name}.{key}": value}), tmp_path / "onnx")
