"""`Engine.embed`, `rerank` and `classify`, on plans of tiny models."""

import asyncio
import os

import encoders
import numpy as np
import pytest
from encoders import QUERY, TEXTS
from hypothesis import given, settings
from hypothesis import strategies as st

from precast.runtime import AsyncEngine, Engine, OptionError
from precast.runtime.core.packing import PackingScheduler
from precast.runtime.core.request import Request
from precast.runtime.errors import ContextLengthError
from precast.runtime.plan.step_limits import StepLimits

SHORT = TEXTS[:4]
USUAL = ("bert", "bert-reranker", "modernbert-classifier", "qwen3")


@pytest.fixture(scope="module")
def embedder(encoder_plan):
    with Engine(encoder_plan("bert"), threads=1) as engine:
        yield engine


@pytest.mark.parametrize("name", encoders.MODELS if os.environ.get("PRECAST_LARGE_TESTS") else USUAL)
def test_a_plan_gives_the_references_rows(name, encoder_plan):
    tolerance = 2e-3 if name == "qwen3" else 2e-5  # it has a KV cache of 16 bits
    np.testing.assert_allclose(encoders.plan_outputs(encoder_plan(name)), encoders.expected(name), atol=tolerance)


@pytest.mark.parametrize(("name", "quant"), [("modernbert", "int8"), ("qwen3", "none")])
def test_an_embedding_has_the_same_bits_in_any_batch(name, quant, encoder_plan):
    random = np.random.default_rng(0)
    with Engine(encoder_plan(name, quant), threads=1, prefix_cache=False) as engine:
        alone = np.concatenate([engine.embed([text], truncate=True) for text in TEXTS])
    assert encoders.cosines(alone, encoders.expected(name)).min() > 0.999
    with Engine(encoder_plan(name, quant), threads=3) as engine:
        for count in (2, 9, 40):
            chosen = random.integers(len(TEXTS), size=count)
            assert np.array_equal(engine.embed([TEXTS[i] for i in chosen], truncate=True), alone[chosen])


def test_prompts_token_ids_and_dimensions(embedder):
    found = embedder.embed(TEXTS, prompt_name="query", truncate=True)
    np.testing.assert_allclose(found, encoders.expected("bert-query"), atol=2e-5)
    tokens = embedder._core.tokenizer.encode(encoders.PROMPTS["query"] + TEXTS[1])
    assert np.array_equal(embedder.embed([tokens]), found[1:2])
    cut = embedder.embed(SHORT, prompt_name="query", dimensions=5)
    np.testing.assert_allclose(cut, found[:4, :5] / np.linalg.norm(found[:4, :5], axis=1, keepdims=True), atol=1e-6)
    assert embedder.embed([]).shape == (0, 24) and embedder.embed("one").shape == (1, 24)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.embed(TEXTS), r"texts\[6\] has \d+ tokens.*length is 150 tokens.*truncate"),
        (lambda x: x.embed([[2, 64]]), "holds 64; token ids run from 0 to 63"),
        (lambda x: x.embed(["a", []]), r"texts\[1\] is empty"),
        (lambda x: x.embed(["a", None]), "must be text or a list of token ids, not NoneType"),
        (lambda x: x.embed(b"a"), "not bytes"),
        (lambda x: x.embed(["a", "\ud800"]), r"texts\[1\] is not valid Unicode"),
        (lambda x: x.embed([("a", "b")]), "pair of texts"),
        (lambda x: x.embed("a", prompt_name="title"), "no prompt named 'title'. Choose from query, document"),
        (lambda x: x.embed("a", dimensions=25), "from 1 to 24"),
        (lambda x: x.generate("a"), "is an embedding model, so it cannot generate text.*Engine.embed"),
        (lambda x: x.chat([{"role": "user", "content": "a"}]), "cannot generate text"),
        (lambda x: x.rerank("a", ["b"]), "cannot rerank documents.*choose a reranker"),
        (lambda x: x.classify("a"), "cannot classify"),
    ],
)
def test_bad_input_gets_cause_and_remedy_and_spoils_nothing(call, message, embedder):
    with pytest.raises(OptionError, match=message):
        call(embedder)
    np.testing.assert_allclose(embedder.embed(SHORT), encoders.expected("bert")[:4], atol=2e-5)


def test_a_language_model_does_not_embed(tiny_plan):
    with Engine(tiny_plan()) as engine, pytest.raises(OptionError, match=r"cannot embed texts.*an embedding model"):
        engine.embed("a")


def test_documents_come_best_first_and_a_pair_can_be_classified(encoder_plan):
    best = np.argsort(-encoders.expected("bert-reranker")[:4, 0]).tolist()
    with Engine(encoder_plan("bert-reranker")) as engine:
        ranked = engine.rerank(QUERY, SHORT, top_n=3)
        assert [x.index for x in ranked] == best[:3]
        assert engine.classify([(QUERY, SHORT[best[0]])])[0].scores == [ranked[0].score]
        with pytest.raises(ContextLengthError, match=r"documents\[6\] and the query have"):
            engine.rerank(QUERY, TEXTS)


def test_the_async_engine_gives_the_same(encoder_plan, embedder):
    async def run():
        async with (
            AsyncEngine(encoder_plan("bert")) as embeds,
            AsyncEngine(encoder_plan("bert-reranker")) as reranks,
            AsyncEngine(encoder_plan("modernbert-classifier")) as classifies,
        ):
            assert classifies.labels == ("sad", "calm", "glad")
            return await asyncio.gather(embeds.embed(SHORT), reranks.rerank(QUERY, SHORT), classifies.classify(SHORT))

    rows, ranked, labelled = asyncio.run(run())
    assert np.array_equal(rows, embedder.embed(SHORT))
    assert ranked[0].index == encoders.expected("bert-reranker")[:4].argmax()
    labels = np.array(["sad", "calm", "glad"])[encoders.expected("modernbert-classifier")[:4].argmax(axis=1)]
    assert [x.label for x in labelled] == labels.tolist()


def submit(scheduler, lengths):
    requests = [Request([0] * n, n - 1, num_tokens_ahead=sum(lengths[:i])) for i, n in enumerate(lengths)]
    for request in requests:
        scheduler.add(request)
    return requests


def run_step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        scheduler.remove(chunk.request)
    return chunks


@settings(max_examples=50)
@given(st.lists(st.lists(st.integers(1, 100), min_size=1, max_size=30), min_size=1, max_size=4))
def test_steps_hold_whole_texts_within_their_budget_and_each_text_once(calls):
    scheduler = PackingScheduler(None, StepLimits(100, 8, 8), 64)
    submitted, done = [], []
    while calls or scheduler.waiting:
        submitted += submit(scheduler, calls.pop()) if calls else []
        chunks = run_step(scheduler)
        assert all(chunk.tokens == chunk.request.tokens for chunk in chunks) and 0 < len(chunks) <= 8
        assert len(chunks) == 1 or sum(chunk.stop for chunk in chunks) <= 64
        done += [chunk.request for chunk in chunks]
    assert len(done) == len(submitted) and set(done) == set(submitted)


def test_a_lone_query_does_not_wait_for_the_thousands_of_texts_before_it():
    scheduler = PackingScheduler(None, StepLimits(100, 8, 8), 64)
    submit(scheduler, [30] * 1000)
    submit(scheduler, [30] * 1000)
    for _ in range(300):
        run_step(scheduler)
    (query,) = submit(scheduler, [5])
    assert query in [chunk.request for chunk in run_step(scheduler)]
