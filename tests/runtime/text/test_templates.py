"""A chat template is untrusted: it cannot reach Python, and its time and memory are limited."""

import pytest
import tiny
from serving import Server

from precast.compiler import compile_model
from precast.runtime import ModelError, OptionError
from precast.runtime.text import sandbox
from precast.runtime.text.tokenizer import Tokenizer

LOOPS = "{% for a in range(100000) %}" * 3 + "{% endfor %}" * 3
SLOW = [
    LOOPS,
    "{% set r = range(100000) | list %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
]
DOUBLING = "{% set n = namespace(x=START) %}{% for _ in range(64) %}{% set n.x = STEP %}{% endfor %}{{ n.x }}"
LARGE = [
    '{{ "x" * 8000000000 }}',
    "{{ [0] * 8000000000 }}",
    "{{ 9 ** (9 ** 12) }}",
    '{{ "x" | center(8000000000) }}',
    '{{ "x".ljust(8000000000) }}',
    '{{ "%8000000000s" % "x" }}',
    '{{ "{:>8000000000}".format("x") }}',
    '{{ "x\\ny" | indent(8000000000) }}',
    "{{ [[1]] | tojson(indent=8000000000) }}",
    '{{ ("x" * 100000).replace("x", "y" * 100000) }}',
    '{{ range(100000) | join("y" * 100000) }}',
    '{% for _ in range(100000) %}{{ "x" * 100000 }}{% endfor %}',
    *(DOUBLING.replace("START", "'x'").replace("STEP", step) for step in ("n.x + n.x", "n.x ~ n.x", "[n.x, n.x]")),
    DOUBLING.replace("START", "3").replace("STEP", "n.x * n.x"),
    '{% set n = namespace(x=[]) %}{% for i in range(9999) %}{% set n.x = [n.x, "x" * 999999 ~ i] %}{% endfor %}',
]


def chat(template, messages=tiny.CONVERSATION):
    tokenizer = Tokenizer({**tiny.tokenizer_files(), "chat_template.jinja": template.encode()})
    return tokenizer.decode(tokenizer.encode_chat(messages))


@pytest.mark.parametrize("template", ["{{ raise_exception('roles must alternate') }}", "{{ ''.__class__.__mro__ }}"])
def test_a_template_can_refuse_and_cannot_reach_python(template):
    with pytest.raises(OptionError, match=r"must alternate|unsafe"):
        chat(template)


@pytest.mark.parametrize("template", SLOW)
def test_a_template_that_would_never_end_is_stopped(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_TEMPLATE_SECONDS", 0.05)
    with pytest.raises(OptionError, match=r"over its limit of 0\.05 seconds"):
        chat(template)


@pytest.mark.parametrize("template", LARGE)
def test_a_template_cannot_fill_memory(template):
    with pytest.raises(OptionError, match=r"over its limit of (16,777,216 characters|256 MiB)"):
        chat(template)


def test_text_that_a_template_has_dropped_is_not_held_against_it():
    template = "{% set n = namespace(x='') %}{% for m in messages %}{% set n.x = n.x + m.content %}{% endfor %}"
    assert chat(template + "{{ n.x | length }}", [{"role": "user", "content": "x" * 1000}] * 1000) == "1000000"


OVER = {"loops": LOOPS, "size": LARGE[0], "tools": "{% if tools %}" + LARGE[0] + "{% endif %}", "source": "x" * 300_000}


@pytest.mark.parametrize("template", OVER.values(), ids=OVER.keys())
def test_a_build_refuses_a_template_that_is_over_a_limit(template, tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_TEMPLATE_SECONDS", 0.5)
    model = tiny.write_checkpoint(tmp_path / "model")
    (model / "chat_template.jinja").write_text(template)
    with pytest.raises(ModelError, match=r"chat template.*(over its limit|longer than)"):
        compile_model(model, tmp_path / "plan", evaluate=False)


def test_a_server_refuses_what_takes_the_template_over_a_limit_and_keeps_messages_as_text(tmp_path):
    model = tiny.write_checkpoint(tmp_path / "model")
    trap = "{% if messages[0].content == 'large' %}" + LARGE[0] + "{% endif %}"
    (model / "chat_template.jinja").write_text(trap + "{{ messages[0].content }}<|end|>")
    with Server(compile_model(model, tmp_path / "plan", evaluate=False)) as server:
        status, reply = server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": "large"}]})
        assert status == 400 and "over its limit" in reply["error"]["message"]
        _, reply = server.call("/tokenize", {"messages": [{"role": "user", "content": "<|end|>"}]})
        assert reply["tokens"] == [*b"<|end|>", 258]
        assert server.chat("<|end|>").usage.prompt_tokens == len(reply["tokens"])
