"""A model's text files are read as transformers reads them."""

import json

import pytest
import tiny
from oracles import saved

from precast.compiler import compile_model, export_model
from precast.compiler.incremental.freshness import check_plan
from precast.runtime.plan.folder import Plan
from precast.runtime.text.tokenizer import Tokenizer

TOOL_USE = "additional_chat_templates/tool_use.jinja"


def with_settings(name, **changes):
    files = tiny.tokenizer_files()
    return Tokenizer({**files, name: json.dumps(json.loads(files.get(name, "{}")) | changes).encode()})


def test_chat_ids_equal_those_of_transformers_with_one_start_token():
    tokenizer = Tokenizer(tiny.tokenizer_files())
    ids = tokenizer.encode_chat(tiny.CONVERSATION)
    assert ids == saved("tiny")["chat_ids"].tolist() and ids.count(256) == 1
    assert tokenizer.encode("not cut short at eight") == [256, *b"not cut short at eight"]


@pytest.mark.parametrize(
    ("name", "changes", "is_special"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"259": {"content": "<|turn|>", "special": True}}}, True),
        ("tokenizer_config.json", {"additional_special_tokens": ["<|turn|>"]}, True),
        ("tokenizer_config.json", {"extra_special_tokens": {"turn_token": "<|turn|>"}}, True),
        ("special_tokens_map.json", {"pad_token": {"content": "<|turn|>"}}, True),
        ("added_tokens.json", {"<|turn|>": 259}, False),
    ],
)
def test_a_token_that_only_another_file_declares_is_one_token(name, changes, is_special):
    tokenizer = with_settings(name, **changes)
    assert tokenizer.encode("a<|turn|>b") == [256, ord("a"), 259, ord("b")]
    assert tokenizer.is_silent(259) == is_special


def test_a_declared_token_overrides_the_flags_in_the_definition():
    declared = {"258": {"content": "<|end|>", "special": True, "rstrip": True, "normalized": False}}
    tokenizer = with_settings("tokenizer_config.json", added_tokens_decoder=declared)
    assert tokenizer.encode("<|end|>  b") == [256, 258, ord("b")]


def test_a_template_for_tools_reaches_plans_and_exports_and_is_checked(tmp_path):
    model, plan = tiny.write_checkpoint(tmp_path / "model"), tmp_path / "plan"
    (model / "chat_template.jinja").write_text("plain")
    (model / TOOL_USE).parent.mkdir()
    for text in ("first", "second"):
        (model / TOOL_USE).write_text(text)
        if plan.exists():
            assert list(map(str, check_plan(plan, None, None))) == [f"chat template: {TOOL_USE} changed"]
        compile_model(model, plan, evaluate=False)
        assert check_plan(plan, None, None) == []
        tokenizer = Tokenizer(Plan(plan).tokenizer_files())
        assert tokenizer.encode_chat(tiny.CONVERSATION) == list(b"plain")
        assert tokenizer.encode_chat(tiny.CONVERSATION, tools=[{}]) == list(text.encode())
        assert (export_model(model, tmp_path / "onnx").parent / TOOL_USE).read_text() == text


@pytest.mark.parametrize(
    ("settings", "defaults"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": True}, {"temperature": 1.0, "top_k": 50}),
        ({"do_sample": True, "top_k": 0}, {"temperature": 1.0, "top_k": 0}),
        ({"do_sample": False, "temperature": 0.6, "top_k": 20}, {}),
    ],
)
def test_sampling_defaults_are_those_of_transformers(settings, defaults):
    assert with_settings("generation_config.json", **settings).defaults == defaults
