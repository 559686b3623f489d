"""The fields that every generating route takes, and those that OpenAI's two routes with choices share."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from precast.runtime.api.body import Json, Strict
from precast.runtime.api.limits import MAX_N, MAX_STOP_LENGTH, MAX_STOPS
from precast.runtime.chat.conversation import AnswerFormat
from precast.runtime.errors import OptionError
from precast.runtime.params import MAX_LOGPROBS, SamplingParams

Count = Annotated[int, Meta(ge=1)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]  # for the chat template, which is the only control that a model has for it
Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]


class SamplingBody(Strict, kw_only=True):
    """What every generating route takes. `SamplingParams` checks the ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    min_tokens: int = 0
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    stream: bool = False
    service_tier: Literal["auto", "priority", "default", "flex", "scale", "standard_only"] = "default"
    cache_salt: Any = None  # these three keep a prompt's pages from other requests
    user: Any = None
    safety_identifier: Any = None

    @property
    def tier(self) -> str:
        return self.service_tier if self.service_tier in ("priority", "flex") else "default"

    @property
    def holds_reply(self) -> bool:
        """Whether the whole reply is in memory at once."""
        return not self.stream

    @property
    def owners(self) -> tuple[object, ...]:
        """What, besides its API key, another request must have in common with this one to share its pages."""
        return self.cache_salt, self.user, self.safety_identifier

    def sampling(
        self, *, max_tokens: int | None, stop: str | list[str] | None = None, logprobs: int | None = None
    ) -> SamplingParams:
        """Return the parameters of the first choice, given the fields that each API names in its own way."""
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=0 if self.top_k == -1 else self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            stop=stop or (),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
        )


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Strict):
    schema: Json
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Strict):
    """vLLM's spelling."""

    json: Json | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None


class ChoicesBody(SamplingBody, kw_only=True):
    """What `/v1/completions` and `/v1/chat/completions` both take."""

    max_tokens: int | None = None
    max_completion_tokens: Count | None = None
    stop: Stop | Stops = []
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)

    def answer_format(self) -> AnswerFormat | None:
        """Return what `response_format` or `structured_outputs` holds the answer to."""
        found = []
        if (wanted := self.response_format) and wanted.type != "text":
            if (wanted.type == "json_schema") != (wanted.json_schema is not None):
                raise OptionError(
                    "response_format takes a json_schema exactly when that is its type.", field="response_format"
                )
            named = wanted.json_schema or NamedSchema({"type": "object"})
            found.append(AnswerFormat("response_format", named.schema, strict=named.strict is not False))
        outputs = self.structured_outputs
        if outputs.json is not None:
            found.append(AnswerFormat("structured_outputs.json", outputs.json))
        if outputs.regex is not None:
            found.append(AnswerFormat("structured_outputs.regex", regex=outputs.regex))
        if outputs.choice is not None:
            found.append(AnswerFormat("structured_outputs.choice", choices=outputs.choice))
        if len(found) > 1:
            first, second, *_ = (each.field for each in found)
            raise OptionError(f"{first} and {second} cannot be combined. Give one.", field=second)
        return found[0] if found else None
