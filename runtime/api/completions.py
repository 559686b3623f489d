"""`/v1/completions`."""

from typing import Annotated, Any

from msgspec import Meta

from precast.runtime.api.choices import ChoicesJob
from precast.runtime.api.job import Context, Job
from precast.runtime.api.sampling_body import Alternatives, ChoicesBody
from precast.runtime.api.text_choice import TextChoice

DEFAULT_MAX_TOKENS = 16  # as at OpenAI


class CompletionBody(ChoicesBody, kw_only=True):
    """Text or token ids, to be continued with no chat template."""

    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    echo: bool = False
    logprobs: Alternatives | None = None


def prepare_completion(context: Context, body: CompletionBody) -> Job:
    """Check a request, tokenize its prompts and compile its grammar."""
    is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts: Any = [body.prompt] if is_one else body.prompt
    max_tokens = body.max_completion_tokens or body.max_tokens
    params = body.sampling(max_tokens=max_tokens, stop=body.stop, logprobs=body.logprobs)
    replies, echoed = context.complete(
        body, prompts, params, body.answer_format(), n=body.n, echo=body.echo, default_max_tokens=DEFAULT_MAX_TOKENS
    )
    tokenizer = context.core.tokenizer
    choices = [
        TextChoice(reply.generation, tokenizer, prompts[number // body.n], echo=body.echo, logprobs=body.logprobs)
        for number, reply in enumerate(replies)
    ]
    return ChoicesJob(context, body, choices, "cmpl", "text_completion", echoed)
