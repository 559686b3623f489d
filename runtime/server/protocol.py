"""The bodies that the routes accept. A field that is not here is refused, unless it can change nothing."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from precast.runtime.errors import OptionError
from precast.runtime.params import MAX_LOGPROBS, SamplingParams
from precast.runtime.server.limits import MAX_N, MAX_STOP_LENGTH, MAX_STOPS, MAX_TOOLS

IGNORED = frozenset(
    {"model", "metadata", "store", "prompt_cache_key", "prompt_cache_retention"}
    | {"prediction", "request_id", "cache_prompt"}
)
"""Bookkeeping and hints about speed."""

OWNERS = ("cache_salt", "user", "safety_identifier")

NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "modalities": ["text"],
    "priority": 0,
    "skip_special_tokens": True,
    "stop_token_ids": [],
    "suffix": "",
    "typical_p": 1,
    "use_beam_search": False,
}
"""Unsupported fields, each with the one value at which it asks for nothing."""

Schema = dict[str, Any]
Count = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
Choices = Annotated[list[str], Meta(min_length=1)]


class Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    """A JSON object with exactly these fields."""


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class NamedSchema(Strict):
    schema: Schema
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Strict):
    """vLLM's spelling."""

    json: Schema | None = None
    regex: str | None = None
    choice: Choices | None = None


class Function(Strict):
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class GenerationBody(Strict, kw_only=True):
    """What both generating routes take. `SamplingParams` checks the ranges."""

    max_tokens: int | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    service_tier: Literal["auto", "priority", "default", "flex"] = "default"
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    cache_salt: Any = None  # these three keep a prompt's pages from other requests
    user: Any = None
    safety_identifier: Any = None

    @property
    def tier(self) -> str:
        return "default" if self.service_tier == "auto" else self.service_tier

    def sampling(self, *, logprobs: int | None, max_tokens: int | None = None) -> SamplingParams:
        """Return the parameters of the first choice."""
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return SamplingParams(
            max_tokens=max_tokens if limit is None else limit,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=0 if self.top_k == -1 else self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
        )


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    echo: bool = False
    logprobs: Alternatives | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


class TokenizeBody(Strict):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True


class DetokenizeBody(Strict):
    tokens: list[int]


Body = TypeVar("Body", bound=Strict)


def parse_body(content: bytes, kind: type[Body]) -> Body:
    """A null means the same as an absent field."""
    try:
        fields = msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise OptionError(f"The body is not a JSON object: {error}.") from None
    fields = {name: value for name, value in fields.items() if value is not None and name not in IGNORED}
    for name in [name for name in fields if name not in kind.__struct_fields__]:
        if fields.pop(name) != NEUTRAL.get(name) and name not in OWNERS:
            raise OptionError(
                f"{name[:80]} is not supported, and could change the answer. Leave it out.", field=name[:80]
            )
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
        path = re.findall(r"\$\.([^`]+)`", place) + re.findall(r"(?:required|unknown) field `([^`]+)`", cause)
        field = ".".join(path).removesuffix("[...]")[:200]
        raise OptionError(f"Invalid {field or 'body'}: {cause[:200]}.", field=field or None) from None
