"""Small chat templates, one for each way of writing calls. Each is a variation on one frame."""

import functools

from round_trips import Model, byte_tokenizer

_FRAME = """\
{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|stop|>{% endif %}
{% for m in messages %}<|turn|>{{ m.role }}{{ '\\n' }}
{%- if m.role == 'assistant' %}THOUGHT{{ m.content }}{% if m.tool_calls %}CALLS{% endif %}
{%- else %}{{ m.content }}{% endif %}<|stop|>{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}PROMPT{% endif %}"""
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_NAME = "{{ c.function.name }}"
_JSON = "{{ c.function.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_QUOTED = """{% macro q(v) %}{% if v is string %}<|"|>{{ v }}<|"|>\
{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ q(x) }}{{ '' if loop.last else ',' }}\
{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ q(x) }}{{ '' if loop.last else ',' }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
_NINE = """{% for m in messages if m.role == 'tool' and m.tool_call_id | length != 9 %}\
{{ raise_exception('An id has nine characters') }}{% endfor %}"""


def _calls(call, between=""):
    return "{% for c in m.tool_calls %}" + call + "{{ '' if loop.last else '" + between + "' }}{% endfor %}"


def _arguments(argument, between=""):
    return _calls(argument, between).replace("c in m.tool_calls", "k, v in c.function.arguments.items()")


def _template(calls, thought="", prompt=""):
    return _FRAME.replace("THOUGHT", thought).replace("PROMPT", prompt).replace("CALLS", calls)


_OBJECT = f'{{"name": "{_NAME}", "arguments": {_JSON}}}'
_HERMES = _calls(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\\n")
_PARAMETERS = _arguments(f"<parameter={{{{ k }}}}>\n{_VALUE}\n</parameter>\n")
_PAIRS = _arguments(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_VALUE}</arg_value>")
_KEYWORDS = _arguments("{{ k }}={{ v | tojson if v is string else v }}", ", ")

TEMPLATES = {
    "hermes": _template(_HERMES, _THINK),
    "opened thought": _template(_HERMES, "<think>\n{{ m.reasoning_content }}\n</think>\n\n", "<think>\n"),
    "granite": _template("").replace("<|turn|>tools", "<|start_of_role|>tools {# <|tool_call|> #}"),
    "llama": _template("{% set c = m.tool_calls[0] %}" + _OBJECT.replace('"arguments"', '"parameters"')).replace(
        "{{ m.content }}{% if", "{{ '' if m.tool_calls else m.content }}{% if"
    )
    + "{# <|python_tag|> #}",
    "old mistral": _NINE + _template("[TOOL_CALLS][" + _calls(_OBJECT[:-1] + ', "id": "{{ c.id }}"}', ", ") + "]"),
    "new mistral": _template(
        _calls(f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}"), "{% if m.thinking %}[THINK]{{ m.thinking }}[/THINK]{% endif %}"
    ),
    "parameters": _template(_calls(f"<tool_call>\n<function={_NAME}>\n{_PARAMETERS}</function>\n</tool_call>"), _THINK),
    "pairs": _template(_calls(f"<tool_call>{_NAME}{_PAIRS}</tool_call>"), _THINK),
    "quoted": _QUOTED
    + _template(
        _calls(f"<|tool_call>call:{_NAME}{{{{ q(c.function.arguments) }}}}<tool_call|>"),
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}",
    ),
    "python": _template("<|calls|>[" + _calls(f"{_NAME}({_KEYWORDS})", ", ") + "]<|/calls|>"),
    "channels": """\
{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}
{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{% if m.tool_calls %}{% set c = m.tool_calls[0] %}
<|start|>assistant to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>\
{{ c.function.arguments | tojson }}<|call|>\
{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|stop|>' if loop.last else '<|end|>' }}\
{% endif %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}""",
    "unlisted": _template(_calls(f"<|call_begin|>{_NAME}<|sep|>{_JSON}<|call_end|>")).partition("{% endif %}\n")[2],
    "no tools": """\
{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}\
{{ raise_exception('Roles must alternate, and there is no system role') }}{% endif %}\
<|turn|>{{ m.role + '\\n' + m.content | trim }}<|stop|>{% endfor %}\
{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}{% endif %}""",
}


@functools.cache
def model_of(template, markers="control"):
    """Return the model for one of `TEMPLATES`, or for a template's source."""
    source = TEMPLATES.get(template, template)
    ends = [end for end in ("<|stop|>", "<|call|>") if end in source]
    return Model(*byte_tokenizer(source, markers, ends))
