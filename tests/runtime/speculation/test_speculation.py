"""Speculation on real plans. The int8 plan is the model, and the same model in int4 is a draft that is often wrong."""

import json
import platform
import threading

import emulated
import numpy as np
import pytest
import speculating
import tiny
from harness import precast
from oracles import log_softmax
from serving import Server

from precast.compiler import compile_model
from precast.runtime import Engine, OptionError, PlanError, SamplingParams

FEW = dict.fromkeys(b"abc", 12)  # a bias that makes a random model repeat itself
PROMPT = list(b"abcabcacbbacabcaabbcc")
PARAMS = [
    SamplingParams(**{"max_tokens": 40, "seed": 5, "ignore_eos": True, "logit_bias": FEW, **options})
    for options in (
        {"temperature": 0, "logit_bias": None},
        {"temperature": 0, "logprobs": 3},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 1, "top_k": 2, "logprobs": 0},
        {"temperature": 0.5, "repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.1},
        {"temperature": 1, "max_tokens": 120, "stop": ["cbab", "aaac"]},
        {"temperature": 1, "max_tokens": 120, "ignore_eos": False, "logit_bias": {**FEW, 257: 10}},
        {"temperature": 1, "regex": r"(abc){6}\d[ab]{9}"},
        {"temperature": 0, "max_tokens": 7},
    )
]


@pytest.fixture(params=["ngram", "draft", "both"])
def options(request, tiny_plan):
    ngram, draft = {"speculate": "ngram"}, {"draft": tiny_plan("int4")}
    return {"ngram": ngram, "draft": draft, "both": ngram | draft}[request.param]


@pytest.mark.parametrize("cache_tokens", [None, 160])
def test_every_kind_of_request_gets_the_reply_that_it_gets_without_draft_tokens(tiny_plan, options, cache_tokens):
    options = {**options, "kv_cache_tokens": cache_tokens}
    replies, expected, counts = speculating.with_and_without(tiny_plan("int8"), options, [PROMPT] * len(PARAMS), PARAMS)
    assert [vars(reply) | {"cached_tokens": 0} for reply in replies] == [
        vars(reply) | {"cached_tokens": 0} for reply in expected
    ]
    assert [reply.finish_reason for reply in replies[5:8]] == ["stop"] * 3
    assert 30 < counts["num_accepted_tokens"] < counts["num_draft_tokens"]
    assert bool(counts["num_preemptions"]) == bool(cache_tokens)


def test_draft_tokens_stop_at_the_end_of_the_context(tiny_plan, options):
    params = SamplingParams(temperature=0, logit_bias={97: 100})
    replies, expected, counts = speculating.with_and_without(tiny_plan("int8"), options, [[97] * 1000], params)
    assert replies == expected and len(replies[0].token_ids) == 24 and counts["num_accepted_tokens"] > 15


def test_a_later_request_finds_confirmed_draft_tokens_in_the_prefix_cache(tiny_plan, options):
    with speculating.eager_engine(tiny_plan("int8"), **options) as engine:
        longer = PROMPT + engine.generate([PROMPT], PARAMS[3])[0].token_ids
        (again,) = engine.generate([longer], PARAMS[1])
    with Engine(tiny_plan("int8")) as engine:
        assert again.cached_tokens == 48 and again.logprobs == engine.generate([longer], PARAMS[1])[0].logprobs


def test_sampled_replies_follow_the_models_distribution(tiny_plan, options):
    """The second and third tokens are the first that can be drafted. Their nine pairs get a chi-squared test."""
    count, letters = 1000, list(FEW)
    bias = dict.fromkeys(letters, 50)
    each = [SamplingParams(max_tokens=4, temperature=1, seed=seed, logit_bias=bias) for seed in range(count)]
    with speculating.eager_engine(tiny_plan("int8"), **options) as engine:
        expected = np.zeros((3, 3))
        for i, j in np.ndindex(3, 3):
            rows = np.exp(log_softmax(engine.logits([*PROMPT, letters[i], letters[j]])[-3:, letters]))
            expected[j] += count * rows[0, i] * rows[1, j] * rows[2]
        found = np.zeros((3, 3))
        for start in range(0, count, 20):
            for reply in engine.generate([PROMPT] * 20, each[start : start + 20]):
                found[letters.index(reply.token_ids[1]), letters.index(reply.token_ids[2])] += 1
        assert engine._core.loop.scheduler.num_accepted_tokens > count / 5
    assert ((found - expected) ** 2 / expected).sum() < 26.1  # which chance passes once in a thousand times


def test_a_draft_that_is_the_model_itself_draft_tokens_every_sampled_token(tiny_plan):
    params = SamplingParams(max_tokens=60, temperature=1, top_p=0.9, seed=1, ignore_eos=True)
    _, _, counts = speculating.with_and_without(tiny_plan(), {"draft": tiny_plan()}, [PROMPT], params)
    assert counts["num_accepted_tokens"] == counts["num_draft_tokens"] > 30


def test_a_draft_needs_the_same_tokens_though_not_the_same_file(tiny_plan, tmp_path):
    model = tiny.write_checkpoint(tmp_path / "model")
    definition = json.loads((model / "tokenizer.json").read_text())

    def compiled():
        (model / "tokenizer.json").write_text(json.dumps(definition, indent=1))
        return compile_model(model, tmp_path / "draft", quant="int4", evaluate=False)

    Engine(tiny_plan(), draft=compiled()).close()
    definition["model"]["vocab"] |= {"a": 98, "b": 97}
    before = set(threading.enumerate())
    with pytest.raises(OptionError, match=r"another vocabulary.*token 97 is 'b' against 'a'.*--speculate ngram"):
        Engine(tiny_plan(), draft=compiled())
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"speculate": "eagle"}, OptionError, "must be 'ngram'"),
        ({"draft": True}, OptionError, "path of a plan"),
        ({"draft": "nowhere"}, PlanError, "nowhere is not a plan"),
    ],
)
def test_a_bad_option_is_refused(tiny_plan, given, error, message):
    with pytest.raises(error, match=message):
        Engine(tiny_plan(), **given)


def test_the_commands_take_the_options_and_the_server_counts_draft_tokens(tiny_plan):
    flags = ("--speculate", "ngram", "--draft", tiny_plan("int8"))
    plain, drafted = (precast("run", tiny_plan(), "-p", "hi", "--max-tokens", 30, *own) for own in ((), flags))
    assert drafted.returncode == 0 and drafted.stdout == plain.stdout
    with Server(tiny_plan(), *flags) as server:
        chunks = list(server.complete("a" * 30, max_tokens=400, logit_bias={97: 100}, stream=True))
        assert "".join(chunk.choices[0].text for chunk in chunks) == "a" * 400
        right = server.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < right == server.metric("spec_decode_num_draft_tokens_total") == 400 - server.metric("steps_total")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator's coroutines are written for x86-64")
@pytest.mark.parametrize("source", ["ngram", "draft on the GPU", "draft on the CPU"])
def test_an_emulated_gpu_checks_draft_tokens(source, drivers, emulated_int4, tiny_plan):
    drafts = {"draft on the GPU": emulated_int4, "draft on the CPU": tiny_plan("int8")}
    options = {"draft": drafts[source]} if source in drafts else {"speculate": "ngram"}
    params = [SamplingParams(max_tokens=16, temperature=0), SamplingParams(max_tokens=24, seed=0, logit_bias=FEW)]
    replies, expected, counts = emulated.on_fake_gpu(
        drivers, "sm_90", speculating.with_and_without, emulated_int4, options, [PROMPT[1:], PROMPT[3:]], params
    )
    assert replies == expected and counts["num_accepted_tokens"] > 2
