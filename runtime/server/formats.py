"""The grammar for the format that a request asks its reply to have."""

from dataclasses import dataclass

from precast.runtime.errors import OptionError
from precast.runtime.server.protocol import GenerationBody
from precast.runtime.text.grammar import choices_rule, json_rule, regex_rule


@dataclass(frozen=True)
class Rule:
    """A Lark expression, and the request field that it came from."""

    lark: str
    field: str


def requested_format(body: GenerationBody) -> Rule | None:
    """From `response_format` or `structured_outputs`."""
    rules, outputs = [], body.structured_outputs
    if (wanted := body.response_format) and wanted.type != "text":
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise OptionError(
                "response_format takes a json_schema exactly when that is its type.", field="response_format"
            )
        schema = wanted.json_schema.schema if wanted.json_schema else {"type": "object"}
        rules.append(Rule(json_rule(schema, "response_format"), "response_format"))
    if outputs.json is not None:
        rules.append(Rule(json_rule(outputs.json, "structured_outputs.json"), "structured_outputs.json"))
    if outputs.regex is not None:
        rules.append(Rule(regex_rule(outputs.regex), "structured_outputs.regex"))
    if outputs.choice is not None:
        rules.append(Rule(choices_rule(outputs.choice, "structured_outputs.choice"), "structured_outputs.choice"))
    if len(rules) > 1:
        raise OptionError(f"{rules[0].field} and {rules[1].field} cannot be combined. Give one.", field=rules[1].field)
    return rules[0] if rules else None
