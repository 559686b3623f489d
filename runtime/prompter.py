"""Turn what a person types, or puts in a file, into requests."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from precast.runtime.core import Core
from precast.runtime.errors import PrecastError
from precast.runtime.generation import Generation
from precast.runtime.params import SamplingParams
from precast.runtime.prompt_file import Job
from precast.runtime.text.tokenizer import is_conversation

DEFAULT_MAX_TOKENS = 1024
JOBS_AT_ONCE = 4096  # bounds memory, and is large enough that the batch is seldom short of work


@dataclass(frozen=True)
class Prompter:
    """Applies one command's options to each of its prompts."""

    core: Core
    params: SamplingParams
    raw: bool = False
    system: str | None = None

    def prepare(self, prompt: Any, **overrides: Any) -> Generation:
        """Text is a user's message unless `raw`. Decoding is greedy unless the model or an option implies sampling."""
        params, tokenizer = dataclasses.replace(self.params, **overrides), self.core.tokenizer
        hints = (params.temperature, params.top_k, params.top_p, params.min_p, params.seed)
        if all(hint is None for hint in hints) and "temperature" not in tokenizer.defaults:
            params = dataclasses.replace(params, temperature=0)
        if isinstance(prompt, str) and not self.raw:
            prompt = [{"role": "user", "content": prompt}]
        if is_conversation(prompt):
            has_system = self.system is None or prompt[0].get("role") == "system"
            prompt = tokenizer.encode_chat(
                prompt if has_system else [{"role": "system", "content": self.system}, *prompt]
            )
        return self.core.prepare(prompt, params, default_max_tokens=DEFAULT_MAX_TOKENS)

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[dict[str, Any]]:
        """One record for each job, in order: its reply, or its `error`."""
        for start in range(0, len(jobs), JOBS_AT_ONCE):
            prepared = [(job, self._try(job)) for job in jobs[start : start + JOBS_AT_ONCE]]
            with closing(self.core.complete([made for _, made in prepared if isinstance(made, Generation)])) as replies:
                for job, made in prepared:
                    reply = next(replies) if isinstance(made, Generation) else made
                    result = (
                        {"error": str(reply)} if isinstance(reply, str | PrecastError) else dataclasses.asdict(reply)
                    )
                    yield {"line": job.line, **({} if job.id is None else {"id": job.id}), **result}

    def _try(self, job: Job) -> Generation | str:
        try:
            return job.error or self.prepare(job.prompt, **job.overrides)
        except PrecastError as error:
            return str(error)
