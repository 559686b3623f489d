"""A reply's text is what the tokenizer would decode, up to its stop string."""

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from vocabularies import STYLES, spoken, style_files, texts

from precast.runtime import Engine, SamplingParams
from precast.runtime.text.grammar import GrammarCompiler, literal
from precast.runtime.text.stream import TextStream
from precast.runtime.text.tokenizer import Tokenizer

BYTES, PIECES = Tokenizer(tiny.tokenizer_files()), Tokenizer(tiny.sentencepiece_files())
TOKENIZERS = {style: Tokenizer(style_files(style)) for style in STYLES}
CHARACTERS = st.sampled_from([list(character.encode()) for character in " \né龘🦜"])
TOKENS = st.one_of(st.integers(0, 255), st.integers(256, 300)).map(lambda token: [token])  # some ids have no token
SCRIPTS = st.lists(TOKENS | CHARACTERS, min_size=1, max_size=12).map(lambda runs: [t for run in runs for t in run])


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=300)
@given(script=SCRIPTS)
def test_streamed_text_is_the_tokenizers_own_decoding(style, script):
    tokenizer = TOKENIZERS[style]
    shown = [token for token in script if not tokenizer.is_silent(token)]
    assert "".join(texts(tokenizer, script, starts_text=True, ignore_eos=True)) == tokenizer.decode(shown)
    continued = "".join(texts(tokenizer, script, ignore_eos=True))
    assert "h" + continued == tokenizer.decode([tokenizer.token_id("h"), *shown])


def test_gemmas_indents_are_spaces_in_text_labels_and_grammars():
    gemma = TOKENIZERS["gemma"]
    indent = gemma.token_id("▁▁▁▁")
    assert texts(gemma, [indent]) == [gemma.token_label(indent)] == ["    "]
    grammars = GrammarCompiler(gemma, 300)
    assert grammars.compile("start: / +h/", "regex").allowed()[indent]
    assert not grammars.compile(f"start: {literal('▁▁▁▁')}", "choices").allowed()[indent]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte-level", "byte-fallback"])
@pytest.mark.parametrize("max_tokens", range(1, 13))
def test_characters_are_never_split(tokenizer, max_tokens):
    script = list("🦜龘🦜龘".encode())
    pieces = texts(tokenizer, script, max_tokens)
    assert "".join(pieces) == tokenizer.decode(script[:max_tokens])
    assert "\ufffd" not in "".join(pieces[:-1])


def test_sentencepiece_keeps_the_first_space_only_in_a_continuation():
    script = PIECES.encode("hello   world 🦜 hello", add_special_tokens=False)
    assert "".join(texts(PIECES, script)) == " hello   world 🦜 hello"
    assert "".join(texts(PIECES, script, starts_text=True)) == "hello   world 🦜 hello"


def test_a_chats_reply_starts_a_text_and_a_completion_continues_one(tiny_plan):
    params = SamplingParams(max_tokens=2, logit_bias={PIECES.token_id("▁"): 100})
    with Engine(tiny_plan()) as engine:
        engine._core.tokenizer = Tokenizer(style_files("sentencepiece", "A"))
        assert engine.chat(tiny.CONVERSATION, params).text == " "
        assert engine.generate([[65]], params)[0].text == "  "


def test_a_stop_string_inside_tokens_does_not_leak_and_a_near_miss_is_released():
    script = PIECES.encode("hello world", add_special_tokens=False)
    assert texts(PIECES, script) == [" hel", "lo", " w", "or", "ld"]
    assert texts(PIECES, script, stop="o wo") == [" hel", "l", "", ""]
    assert spoken(PIECES, script, stop="o wo")[-1].finish_reason == "stop"
    assert texts(PIECES, script, stop="o wow") == [" hel", "l", "", "o wor", "ld"]
    assert texts(PIECES, script, 3, stop="o wow") == [" hel", "l", "o w"]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("stop", "text", "num_tokens"),
    [("<|im_start|>", "h\n", 3), ("\n<|im_start|>w", "h", 4), ("<|im_start|>d", "h\nwo", 5), ("\n", "h", 2)],
)
def test_a_stop_string_can_hold_a_control_token_which_is_never_shown(style, stop, text, num_tokens):
    tokenizer = TOKENIZERS[style]
    script = [tokenizer.token_id("h"), ord("\n"), *map(tokenizer.token_id, ["<|im_start|>", "w", "o"])]
    pieces = texts(tokenizer, script, stop=stop)
    assert ("".join(pieces), len(pieces)) == (text, num_tokens)


@given(st.lists(st.text("abé", max_size=3), min_size=1), st.text("abé", min_size=1, max_size=4))
def test_a_stream_is_the_text_up_to_its_stop_string(pieces, stop):
    stream, shown = TextStream([stop]), ""
    for number, piece in enumerate(pieces, 1):
        shown += "" if stream.matched else stream.push(piece, last=number == len(pieces))
    assert shown == "".join(pieces).partition(stop)[0]


@pytest.mark.parametrize("end", [257, 258])
def test_any_listed_end_token_stops_the_reply(end):
    assert [(piece.text, piece.finish_reason) for piece in spoken(BYTES, [65, end, 66])] == [("A", None), ("", "stop")]
    assert texts(BYTES, [65, end, 66], ignore_eos=True) == ["A", "", "B"]
