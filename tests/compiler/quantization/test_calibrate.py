import json

import adapters
import numpy as np
import pytest
import tiny
from harness import plan_logits
from oracles import divergence, onnx_logits

from precast.compiler import compile_model
from precast.compiler.quantization.calibration.given import tokenize_given
from precast.compiler.source.text_file import read_text
from precast.runtime import Engine, ModelError, OptionError
from precast.runtime.plan.summary import summarize
from precast.runtime.text.tokenizer import Tokenizer

PROSE = "".join(f"Sentence {i} says that {i * i} is a square.\n" for i in range(90))


def losses(plans, graph, tokens):
    expected = onnx_logits(graph / "model.onnx", tokens)
    return [divergence(expected, plan_logits(plan, tokens)).mean() for plan in plans]


def test_calibration_loses_less_on_more_text_of_the_same_kind(checkpoint, tiny_plan, tiny_onnx, tmp_path):
    """The text is long enough that the model samples none, so the result does not depend on the sampler."""
    (text := tmp_path / "text.txt").write_text(PROSE)
    plan = compile_model(checkpoint, tmp_path / "plan", quant="int4", calibration_text=text, evaluate=False)
    held_out = "".join(f"Sentence {i} says that {i * i} is a square.\n" for i in range(200, 206))
    plain, calibrated = losses([tiny_plan(), plan], tiny_onnx(), [256, *held_out.encode()])
    assert "sampled" not in summarize(plan)["notes"][0]
    assert calibrated < 0.3 * plain

    logits = []  # an adapter joins it as it joins the unquantized plan
    for own in (tiny_plan("none"), plan):
        with Engine(own, lora={"x": adapters.write_adapter(tmp_path / "x", "plain")}) as engine:
            logits.append([engine.logits([256, *held_out.encode()], lora=name) for name in ("x", None)])
    (expected, _), (adapted, base) = logits
    assert divergence(expected, adapted).mean() < 0.2 * divergence(expected, base).mean()


def test_a_short_text_is_filled_up_and_the_kernels_stay_the_same(checkpoint, tiny_plan, tiny_onnx, tmp_path):
    (text := tmp_path / "text.txt").write_text(PROSE[:600])
    plan = compile_model(checkpoint, tmp_path / "plan", quant="int4", calibration_text=text, evaluate=False)
    plain, calibrated = losses([tiny_plan(), plan], tiny_onnx(), tiny.TOKENS)
    assert calibrated < plain  # the sampled text also covers tokens that the given text lacks
    (library,) = plan.glob("kernels/*")
    assert library.read_bytes() == (tiny_plan() / "kernels" / library.name).read_bytes()
    summary = summarize(plan)
    assert summary["weight_bytes"] == summarize(tiny_plan())["weight_bytes"] and summary["options"]["calibrate"]
    assert "603 tokens of text.txt, 512 tokens of the smoothing text and 1,792 that the model" in summary["notes"][0]
    assert {path.name for path in plan.iterdir()} == {path.name for path in tiny_plan().iterdir()}


def tokenize(path):
    return tokenize_given(path, read_text(path, "text"), Tokenizer(tiny.tokenizer_files()), 512, 259)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chats_go_through_the_template_however_the_file_was_saved(encoding, tmp_path):
    records = [{"messages": tiny.CONVERSATION}, {"text": PROSE[:300]}]
    chat = Tokenizer(tiny.tokenizer_files()).encode_chat(tiny.CONVERSATION, add_generation_prompt=False)
    for name, text in (("a.txt", "\n".join(map(json.dumps, records))), ("b.json", json.dumps(records, indent=1))):
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
        assert tokenize(tmp_path / name) == [chat, [256, *PROSE[:300].encode()]]


def test_a_spreadsheet_calibrates_on_its_text_column(tmp_path):
    document = "One; two,\nand three. " * 15
    (tmp_path / "a.csv").write_text(f'Samples;\n;\nID;Text\n1;"{document}"\n;\n', encoding="utf-16", newline="\r\n")
    assert tokenize(tmp_path / "a.csv") == [[256, *document.encode()]]


def test_an_array_too_long_to_read_whole_gives_its_first_items(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"Text": "a" * 300, "padding": "x" * 1_000_000}] * 6))
    assert tokenize(tmp_path / "a.json") == [[256, *b"a" * 300]] * 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"Hello.", "too short.*7 tokens"),
        (PROSE.encode() + b"caf\xe9.", "not UTF-8"),
        (bytes(range(256)) * 9, "binary"),
        (b'{"text": "a"}\n{"text": ', "line 2, is not valid JSON"),
        (b'{"txt": "a"}\n{"txt": "b"}', 'line 1, has no "messages"'),
        (b'{"messages": [{"role": "user"}]}', "not a usable chat.*content"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_calibration_text_is_refused(content, message, checkpoint, tmp_path):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(OptionError, match=message):
        compile_model(checkpoint, tmp_path / "plan", calibration_text=tmp_path / "text.txt")
    assert {path.name for path in tmp_path.iterdir()} <= {"text.txt"}


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"])
def test_calibration_names_a_weight_that_is_not_a_number(name, tmp_path):
    (weights := tiny.tensors(tiny.LLAMA))[name][5, 7] = np.nan
    (tmp_path / "text.txt").write_text(PROSE)
    model = tiny.write_checkpoint(tmp_path / "model", weights=weights)
    with pytest.raises(ModelError, match=f"{name} holds NaN"):
        compile_model(model, tmp_path / "plan", calibration_text=tmp_path / "text.txt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "auto"}, "needs a budget"),
        ({"max_kld": 0}, "above 0"),
        ({"quant": "auto", "max_size_mib": float("inf")}, "above 0"),
        ({"max_kld": float("nan")}, "above 0"),
        ({"max_kld": 0.1, "evaluate": False}, "Leave one out"),
        ({"quant": "none", "calibrate": True}, "nothing to calibrate"),
    ],
)
def test_options_that_contradict_are_refused(options, message, checkpoint, tmp_path):
    with pytest.raises(OptionError, match=message):
        compile_model(checkpoint, tmp_path / "plan", **options)
