"""Run a file of prompts for `precast run --input`, with a progress bar and an orderly stop."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from precast.runtime.batch.output import FileOutput, OrderedOutput
from precast.runtime.batch.prompt_file import Job
from precast.runtime.batch.records import encode_record, fingerprint_jobs
from precast.runtime.batch.runner import Runner
from precast.runtime.progress_bar import progress_bar
from precast.runtime.prompter import Prompter


def answer_file(prompter: Prompter, jobs: list[Job], path: Path | None) -> int:
    """Write a record for each job to `path`, or else to standard output, and return the exit code."""
    fingerprints = fingerprint_jobs(prompter, jobs)
    runner = Runner(prompter)
    output = FileOutput(path, fingerprints) if path else OrderedOutput(_print_record, fingerprints)
    finished = len(output.done)
    failed = cut_off = 0
    if finished:
        print(f"Resuming: {finished:,} of {len(jobs):,} prompts are already answered.", file=sys.stderr)
    with (
        _stopping_on_signals(runner),
        contextlib.closing(output),
        contextlib.closing(runner.run(job for job in jobs if job.line not in output.done)) as outcomes,
        progress_bar("Answering", len(jobs), done=finished, visible=bool(path) or not sys.stdout.isatty()) as bar,
    ):
        for job, outcome in outcomes:
            output.write(job.line, encode_record(job, outcome, fingerprints[job.line]))
            bar.update()
            finished += 1
            if outcome.get("error"):
                failed += 1
            elif outcome.get("finish_reason") == "length":
                cut_off += job.overrides.get("max_tokens", prompter.params.max_tokens) is None
    if cut_off:
        print(f"note: {cut_off:,} of the replies were cut off; see --max-tokens.", file=sys.stderr)
    if finished < len(jobs):
        remedy = "The same command resumes." if path else "Give them to --output, as a file, to resume."
        print(f"{finished:,} of {len(jobs):,} prompts have records. {remedy}", file=sys.stderr)
        raise KeyboardInterrupt
    if failed:
        print(f"error: {failed} of {len(jobs)} prompts failed; their records say why.", file=sys.stderr)
    return 2 if failed else 0


def _print_record(record: bytes) -> None:
    print(record.decode(), end="", flush=True)


@contextlib.contextmanager
def _stopping_on_signals(runner: Runner) -> Iterator[None]:
    """Have the first Ctrl-C or SIGTERM stop between records, where an exception could land in the middle of one."""

    def stop(*_: object) -> None:
        if runner.stopped:
            raise KeyboardInterrupt
        runner.stop()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
