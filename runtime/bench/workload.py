"""Make the queries that a benchmark sends."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from precast.runtime.batch.prompt_file import read_jobs
from precast.runtime.errors import OptionError
from precast.runtime.params import SamplingParams
from precast.runtime.text.tokenizer import is_conversation

WORDS = (
    "time year people way day man thing world life hand part child eye place work week case point home water room "
    "area money story fact month book job word side kind head house friend power hour game line end law car city name"
)
"""Each is one token in the common vocabularies, so a made-up prompt has about the length asked for on any server."""


@dataclass(frozen=True)
class Query:
    """One request: messages, or text to continue."""

    prompt: Any
    max_tokens: int
    ignore_eos: bool


def made_up_queries(prompt_tokens: int, output_tokens: int, seed: int | None, *, raw: bool) -> Iterator[Query]:
    """Yield prompts of random words, which no prefix cache holds, with replies of exactly the length asked."""
    chooser = random.Random(seed)
    words = WORDS.split()
    while True:
        yield Query(_wrapped(" ".join(chooser.choices(words, k=prompt_tokens)), raw), output_tokens, ignore_eos=True)


def file_queries(name: str, output_tokens: int, *, raw: bool) -> Iterator[Query]:
    """Return the user's own prompts, over and over, each answered until the model stops."""
    queries = []
    for job in read_jobs(name):
        if job.request:  # only its prompt and its length shape the load
            body = job.request.body
            length = body.get("max_completion_tokens") or body.get("max_tokens") or output_tokens
            job = replace(job, prompt=body.get("messages", body.get("prompt")), overrides={"max_tokens": length})
        if job.error or not (isinstance(job.prompt, str) or is_conversation(job.prompt)):
            raise OptionError(f"{name}, line {job.line}: {job.error or 'Give text or messages.'}", field="input")
        try:
            params = SamplingParams(**{"max_tokens": output_tokens, **job.overrides})
        except OptionError as error:
            raise OptionError(f"{name}, line {job.line}: {error}", field="input") from None
        queries.append(Query(_wrapped(job.prompt, raw), params.max_tokens or 0, params.ignore_eos))
    return itertools.cycle(queries)


def _wrapped(prompt: Any, raw: bool) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) and not raw else prompt
