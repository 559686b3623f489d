"""`/v1/completions`."""

from typing import Any

from precast.runtime.engine_core import EngineCore
from precast.runtime.errors import OptionError
from precast.runtime.server.formats import requested_format
from precast.runtime.server.job import Choice, Job, start_generations
from precast.runtime.server.limits import MAX_SEQUENCES
from precast.runtime.server.protocol import CompletionBody, parse_body
from precast.runtime.server.text_choice import TextChoice

DEFAULT_MAX_TOKENS = 16  # as at OpenAI


def prepare_completion(core: EngineCore, content: bytes, api_key: str | None) -> Job:
    """Check a request, tokenize its prompts and compile its grammar."""
    body = parse_body(content, CompletionBody)
    prompts: list[Any] = (
        [body.prompt] if isinstance(body.prompt, str) or isinstance(body.prompt[0], int) else body.prompt
    )
    if len(prompts) * body.n > MAX_SEQUENCES:
        raise OptionError(f"Prompts times n may be at most {MAX_SEQUENCES}. Split the request.", field="prompt")
    answer = requested_format(body)
    constraint = core.grammars.compile(f"start: {answer.lark}", answer.field) if answer else None
    params = body.sampling(logprobs=body.logprobs, max_tokens=DEFAULT_MAX_TOKENS)
    generations, echoed = start_generations(core, body, prompts, params, api_key, echo=body.echo)
    choices: list[Choice] = []
    for number, generation in enumerate(generations):
        generation.constraint = constraint.copy() if constraint else None
        choices.append(TextChoice(generation, core.tokenizer, body, prompts[number // body.n]))
    stream = body.stream_options if body.stream else None
    return Job(choices, body.n, body.tier, stream, echoed, "cmpl", "text_completion", "text_completion")
