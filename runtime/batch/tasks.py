"""Turn a prompt file's job into generations, and their pieces or its error into the fields of its record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from precast.runtime.api.body import Json
from precast.runtime.api.endpoints import ENDPOINTS, describe_error, nearest_route
from precast.runtime.api.errors import HttpError, status_of
from precast.runtime.api.job import Context
from precast.runtime.batch.prompt_file import Job
from precast.runtime.batch.requests import ServerRequest
from precast.runtime.core.generation import Generation
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.params import SamplingParams
from precast.runtime.prompter import Prompter
from precast.runtime.results import Piece


@dataclass(frozen=True)
class Task:
    """`answer` takes the pieces of each generation, once all have finished."""

    generations: Sequence[Generation]
    answer: Callable[[Sequence[Sequence[Piece]]], Json]


def prepare_task(prompter: Prompter, job: Job) -> Task:
    """Check a job, and return what has to run for it."""
    if job.error:
        raise OptionError(job.error)
    if job.request:
        return _prepare_request(prompter, job, job.request)
    reply = prompter.prepare(job.prompt, job.carried.get("model"), **job.overrides)
    return Task([reply.generation], lambda pieces: vars(reply.complete(pieces[0])))


def describe_failure(job: Job, error: PrecastError) -> Json:
    """Return the fields of a failed job's record, in the kind of its line."""
    if not job.request:
        return {"error": str(error)}
    body = describe_error(job.request.path, error)
    if not job.request.is_batch_format:
        return body
    summary = {"code": body["error"].get("code") or body["error"]["type"], "message": body["error"]["message"]}
    return _batch_output(job, status_of(error), body) | {"error": summary}


def _prepare_request(prompter: Prompter, job: Job, request: ServerRequest) -> Task:
    if request.path not in ENDPOINTS:
        remedy = f"Set url to one such as {nearest_route(request.path, list(ENDPOINTS))}"
        raise HttpError(404, f"There is no route {request.path[:100]}. {remedy}.", "unknown_route")
    # A value that a request gives wins over the command's, also if it is the default, such as a penalty of 0.
    given = {name: unset for name, unset in vars(SamplingParams()).items() if request.body.get(name) is not None}
    adapter = prompter.find_adapter(request.body.get("model"))
    context = Context(
        prompter.core, defaults=replace(prompter.params, **given), system=prompter.system, adapter=adapter
    )
    prepared = ENDPOINTS[request.path].prepare(context, {**request.body, "stream": None})

    def answer(pieces: Sequence[Sequence[Piece]]) -> Json:
        body = prepared if isinstance(prepared, dict) else prepared.whole(pieces)
        return _batch_output(job, 200, body) if request.is_batch_format else body

    return Task(() if isinstance(prepared, dict) else prepared.generations, answer)


def _batch_output(job: Job, status: int, body: Json) -> Json:
    response = {"status_code": status, "request_id": f"req_{job.line}", "body": body}
    return {"id": f"batch_req_{job.line}", "response": response, "error": None}
