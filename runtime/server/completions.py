"""`/v1/completions`."""

from typing import Any

from precast.runtime.core import Core
from precast.runtime.errors import OptionError
from precast.runtime.server.formats import requested_format
from precast.runtime.server.job import Choice, Job
from precast.runtime.server.protocol import CompletionBody, parse_body
from precast.runtime.server.text_choice import TextChoice

DEFAULT_MAX_TOKENS = 16  # as at OpenAI
MAX_SEQUENCES = 256  # prompts times n


def prepare_completion(core: Core, content: bytes) -> Job:
    """Check a request, tokenize its prompts and compile its grammar."""
    body = parse_body(content, CompletionBody)
    prompts: list[Any] = (
        [body.prompt] if isinstance(body.prompt, str) or isinstance(body.prompt[0], int) else body.prompt
    )
    if len(prompts) * body.n > MAX_SEQUENCES:
        raise OptionError(f"Prompts times n may be at most {MAX_SEQUENCES}. Split the request.", field="prompt")
    answer = requested_format(body)
    constraint = core.grammars.compile(f"start: {answer.lark}", answer.field) if answer else None
    choices: list[Choice] = []
    for prompt in prompts:
        tokens = core.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        for number in range(body.n):
            params = body.sampling(number, logprobs=body.logprobs, max_tokens=DEFAULT_MAX_TOKENS)
            generation = core.prepare(tokens, params, tier=body.tier)
            generation.constraint = constraint.copy() if constraint else None
            choices.append(TextChoice(generation, core.tokenizer, body, prompt))
    return Job(body, choices, "cmpl", "text_completion", "text_completion")
