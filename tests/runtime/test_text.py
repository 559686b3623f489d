import json

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from oracles import saved

from precast.runtime import OptionError, SamplingParams
from precast.runtime.generation import Generation
from precast.runtime.text.stream import TextStream
from precast.runtime.text.tokenizer import Tokenizer

BYTES, PIECES = Tokenizer(tiny.tokenizer_files()), Tokenizer(tiny.sentencepiece_files())


def spoken(tokenizer, script, max_tokens=None, **options):
    """The pieces from a model that says the tokens in `script`."""
    params = SamplingParams(temperature=0, **options)
    generation = Generation([0], params, tokenizer, max_tokens=max_tokens or len(script), tier="default")
    pieces = []
    while not pieces or not pieces[-1].finish_reason:
        pieces.append(generation.advance(len(pieces), np.eye(300, dtype=np.float32)[script[len(pieces)]]))
    return pieces


def texts(*arguments, **options):
    return [piece.text for piece in spoken(*arguments, **options)]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte-level", "byte-fallback"])
@pytest.mark.parametrize("max_tokens", range(1, 13))
def test_characters_are_never_split(tokenizer, max_tokens):
    script = list("🦜龘🦜龘".encode())
    pieces = texts(tokenizer, script, max_tokens)
    assert "".join(pieces) == bytes(script[:max_tokens]).decode(errors="replace")
    assert "\ufffd" not in "".join(pieces[:-1])


def test_sentencepiece_spaces_survive_the_first_one_too():
    script = PIECES.encode("hello   world 🦜 hello", add_special_tokens=False)
    assert "".join(texts(PIECES, script)) == " hello   world 🦜 hello"


def test_a_stop_string_inside_tokens_does_not_leak_and_a_near_miss_is_released():
    script = PIECES.encode("hello world", add_special_tokens=False)
    assert texts(PIECES, script) == [" hel", "lo", " w", "or", "ld"]
    assert texts(PIECES, script, stop="o wo") == [" hel", "l", "", ""]
    assert spoken(PIECES, script, stop="o wo")[-1].finish_reason == "stop"
    assert texts(PIECES, script, stop="o wow") == [" hel", "l", "", "o wor", "ld"]
    assert texts(PIECES, script, 3, stop="o wow") == [" hel", "l", "o w"]


@given(st.lists(st.text("abé", max_size=3), min_size=1), st.text("abé", min_size=1, max_size=4))
def test_a_stream_is_the_text_up_to_its_stop_string(pieces, stop):
    stream, shown = TextStream([stop]), ""
    for number, piece in enumerate(pieces, 1):
        shown += "" if stream.stopped else stream.push(piece.encode(), last=number == len(pieces))
    assert shown == "".join(pieces).partition(stop)[0]


def test_chat_ids_equal_those_of_transformers_with_one_start_token():
    ids = BYTES.encode_chat(tiny.CONVERSATION)
    assert ids == saved("tiny")["chat_ids"].tolist() and ids.count(256) == 1
    assert BYTES.encode("not cut short at eight") == [256, *b"not cut short at eight"]


@pytest.mark.parametrize("end", [257, 258])
def test_any_listed_end_token_stops_the_reply(end):
    assert [(piece.text, piece.finish_reason) for piece in spoken(BYTES, [65, end, 66])] == [("A", None), ("", "stop")]
    assert texts(BYTES, [65, end, 66], ignore_eos=True) == ["A", "", "B"]


@pytest.mark.parametrize("template", ["{{ raise_exception('roles must alternate') }}", "{{ ''.__class__.__mro__ }}"])
def test_a_template_can_refuse_and_cannot_reach_python(template):
    tokenizer = Tokenizer({**tiny.tokenizer_files(), "chat_template.jinja": template.encode()})
    with pytest.raises(OptionError, match=r"must alternate|unsafe"):
        tokenizer.encode_chat(tiny.CONVERSATION)


@pytest.mark.parametrize(("do_sample", "defaults"), [(True, {"temperature": 0.6, "top_k": 20}), (False, {})])
def test_sampling_defaults_apply_only_if_the_model_samples(do_sample, defaults):
    config = json.dumps({"do_sample": do_sample, "temperature": 0.6, "top_k": 20}).encode()
    assert Tokenizer({**tiny.tokenizer_files(), "generation_config.json": config}).defaults == defaults
