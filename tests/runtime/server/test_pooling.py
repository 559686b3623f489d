"""`/v1/embeddings`, `/v1/rerank` and `/classify`, on one server that also chats."""

import json
import sys

import encoders
import numpy as np
import openai
import pytest
from encoders import QUERY, TEXTS
from serving import Server

SHORT = TEXTS[:4]
NAMES = {"embedder": "bert", "reranker": "bert-reranker", "classifier": "modernbert-classifier"}

# The command, with a letter in its log for each step: e for an encoder's, and g for one that generates.
# An encoder's step lasts until a running chat has asked for its turn, however late a busy machine lets it.
LOGGING_STEPS = """
import os, sys, time
from precast.cli.main import main
from precast.runtime.core.loop import StepLoop

chats = set()

def step(self, real=StepLoop._step):
    encodes = type(self.scheduler).__name__ == "PackingScheduler"
    os.write(2, b"<e>" if encodes else b"<g>")
    if not encodes:
        chats.add(self)
    while encodes and any(chat._active for chat in chats) and len(self._turn.__self__._queue) < 2:
        time.sleep(0.001)
    real(self)

StepLoop._step = step
sys.exit(main())
"""


@pytest.fixture(scope="module")
def server(tiny_plan, encoder_plan):
    names = [word for name in ("chat", *NAMES) for word in ("--served-model-name", name)]
    plans = map(encoder_plan, NAMES.values())
    with Server(tiny_plan(), *plans, *names, command=(sys.executable, "-c", LOGGING_STEPS)) as running:
        yield running


def embed(server, texts, **options):
    return server.client.embeddings.create(model="embedder", input=texts, **options)


def test_openais_client_gets_embeddings_of_texts_and_of_token_ids(server):
    reply = embed(server, SHORT)  # it asks for base64, and decodes it
    rows = np.array([x.embedding for x in reply.data])
    np.testing.assert_allclose(rows, encoders.expected("bert")[:4], atol=2e-5)
    prompts = [{"model": "embedder", "prompt": encoders.PROMPTS["document"] + text} for text in SHORT]
    tokens = [server.call("/tokenize", body)[1]["tokens"] for body in prompts]
    assert (reply.model, reply.usage.prompt_tokens) == ("embedder", sum(map(len, tokens)))
    assert [x.embedding for x in embed(server, tokens, encoding_format="float").data] == rows.tolist()
    assert embed(server, tokens[1]).data[0].embedding == embed(server, SHORT[1]).data[0].embedding == rows[1].tolist()
    assert len(embed(server, "a", dimensions=7).data[0].embedding) == 7


def test_a_long_text_is_an_error_unless_truncation_is_asked_for(server):
    with pytest.raises(openai.BadRequestError, match=r"input\[6\] has") as refusal:
        embed(server, TEXTS)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    for asked in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        rows = [x.embedding for x in embed(server, TEXTS, extra_body=asked).data]
        np.testing.assert_allclose(rows, encoders.expected("bert"), atol=2e-5)
    assert embed(server, TEXTS[6], extra_body={"truncate_prompt_tokens": 9}).usage.total_tokens == 9


def test_rerank_and_classify_have_their_usual_shapes(server):
    scores = encoders.expected("bert-reranker")[:4, 0]
    body = {"model": "reranker", "query": QUERY, "documents": [{"text": SHORT[0]}, *SHORT[1:]], "top_n": 2}
    assert server.call("/v1/rerank", body)[1]["results"] == [
        {"index": i, "relevance_score": pytest.approx(scores[i], abs=2e-5), "document": {"text": SHORT[i]}}
        for i in np.argsort(-scores)[:2]
    ]
    assert "document" not in server.call("/v1/rerank", body | {"return_documents": False})[1]["results"][0]
    assert server.call("/classify", {"model": "classifier", "input": SHORT})[1]["data"] == [
        {
            "index": i,
            "label": ["sad", "calm", "glad"][x.argmax()],
            "probs": pytest.approx(x, abs=2e-5),
            "num_classes": 3,
        }
        for i, x in enumerate(encoders.expected("modernbert-classifier")[:4])
    ]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "through /v1/embeddings"),
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "choose an embedding model"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "choose a reranker"),
        ("/v1/embeddings", {"input": []}, "Invalid input"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2,048 texts"),
        ("/v1/embeddings", {"input": [1, "a"]}, "token ids run from 0 to 63"),
        ("/v1/embeddings", {"input": ["a", 1]}, "must be text or a list of token ids"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "Invalid encoding_format"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "input_type is not supported"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "leave no text"),
        ("/v1/rerank", {"model": "reranker", "query": "a", "documents": ["b"], "top_n": -1}, "top_n must be"),
    ],
)
def test_a_bad_request_gets_cause_and_remedy_and_disturbs_nobody(path, body, message, server):
    status, reply = server.call(path, {"model": "embedder", **body})
    assert status == 400 and message in reply["error"]["message"]
    assert embed(server, "a").data and server.chat(model="chat", max_tokens=1).choices


def test_embedding_a_thousand_texts_never_pauses_a_chat_for_more_than_a_step(server):
    embed(server, "load the model")
    server.complete(model="chat", max_tokens=1)
    start = len(server.log)
    embedding = server.send("/v1/embeddings", {"model": "embedder", "input": [[7] * 150] * 1000})
    while "<e>" not in server.log[start:]:
        server.call("/health")
    server.complete(model="chat", max_tokens=60)
    assert len(json.load(embedding.getresponse())["data"]) == 1000
    between = [part.count("<e>") for part in server.log[start:].split("<g>")[1:-1]]
    assert len(between) == 59 and max(between) == 1
