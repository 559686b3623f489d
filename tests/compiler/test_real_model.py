import pytest
import tiny
from harness import plan_logits
from large import large_only
from oracles import divergence, onnx_logits, saved

from precast.runtime import Engine, SamplingParams


def test_an_unquantized_plan_matches_transformers_beyond_position_1000(smol_plan):
    reference = saved("smol")
    logits = plan_logits(smol_plan("none"), reference["tokens"])[reference["positions"]]
    assert reference["positions"].max() > 1000
    assert divergence(reference["logits"], logits).max() < 1e-5


@pytest.mark.parametrize("quant", [pytest.param("int8", marks=large_only), "int4"])
def test_a_quantized_plan_matches_onnx_runtime_on_its_graph(quant, smol_onnx, smol_plan):
    tokens = saved("smol")["tokens"][:300].tolist()
    assert divergence(onnx_logits(smol_onnx(quant), tokens), plan_logits(smol_plan(quant), tokens)).mean() < 0.005


def test_it_answers_a_question(smol_plan):
    with Engine(smol_plan("int4")) as engine:
        reply = engine.chat(
            [{"role": "user", "content": "What is the capital of France? Be brief."}],
            SamplingParams(temperature=0, max_tokens=64),
        )
        assert "Paris" in reply.text and reply.finish_reason == "stop"
        assert engine._core.tokenizer.encode_chat(tiny.CONVERSATION) == saved("smol")["chat_ids"].tolist()
