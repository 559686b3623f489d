"""A record is one line of JSON: a job's reply or error, with a fingerprint of what it answers."""

import dataclasses
import json
from typing import Any

import xxhash

from precast.runtime.batch.prompt_file import Job
from precast.runtime.prompter import Prompter
from precast.runtime.results import Completion

RECORD_START = b'{"line": '

_RESERVED = {"line", "error", "fingerprint", *(field.name for field in dataclasses.fields(Completion))}


def fingerprint_jobs(prompter: Prompter, jobs: list[Job]) -> dict[int, str]:
    """Return, by line, a hash of the plan and the options, a dash, and a hash of the job."""
    core = prompter.core
    files = {name: info.xxh3 for name, info in core.plan.manifest.files.items()}
    options = {name: value for name, value in vars(prompter.params).items() if value is not None}
    template = core.tokenizer.chat_template.source if core.options.chat_template else None
    adapters = [(name, adapter.digest) for name, adapter in core.adapters.items()]
    settings = _hash([files, core.max_context, options, prompter.raw, prompter.system, template, *adapters])
    return {job.line: f"{settings}-{_hash_job(job)}" for job in jobs}


def encode_record(job: Job, outcome: dict[str, Any], fingerprint: str) -> bytes:
    """Return the line for a reply or an error. A field of the user's that has one of our names gets `input_`."""
    record: dict[str, Any] = {"line": job.line}
    for name, value in job.carried.items():
        key = name
        while key in _RESERVED or key in outcome or (key != name and key in job.carried):
            key = f"input_{key}"
        record[key] = value
    record |= outcome
    record["fingerprint"] = fingerprint
    return json.dumps(record, ensure_ascii=False, default=vars).encode(errors="backslashreplace") + b"\n"


def _hash_job(job: Job) -> str:
    return _hash([job.prompt, _by_name(job.overrides), _by_name(job.carried), job.request and vars(job.request)])


def _by_name(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted(fields.items())


def _hash(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
