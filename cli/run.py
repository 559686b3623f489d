"""Answer a prompt or a file of prompts, or chat."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from precast.cli import arguments
from precast.cli.parsing import at_most_one, option_group
from precast.cli.sampling import sampling_params

if TYPE_CHECKING:
    from precast.runtime import SamplingParams
    from precast.runtime.cluster.options import ClusterOptions
    from precast.runtime.engine_client import EngineClient, EngineOptions
    from precast.runtime.prompter import Prompter
    from precast.runtime.text.tokenizer import Message


@option_group("cluster", arguments.cluster_options)
@option_group("engine", arguments.engine_options)
@option_group("params", sampling_params)
def command(
    plan: Annotated[str, Argument(metavar="PLAN|MODEL", help="A plan, or a model to compile first.")],
    text: Annotated[str | None, Argument(metavar="PROMPT", help="With neither this nor --input, chat.")] = None,
    prompt: Annotated[str | None, Option("-p", "--prompt", metavar="TEXT", help="The same as PROMPT.")] = None,
    input_file: Annotated[
        str | None, Option("--input", metavar="FILE", help="Prompts as text, JSON Lines, JSON, CSV or TSV.")
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write the records of --input here, resuming.")
    ] = None,
    quant: arguments.Quant = None,
    lora: arguments.Lora = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    as_json: arguments.Json = False,
    *,
    params: "SamplingParams",
    engine: "EngineOptions",
    cluster: "ClusterOptions | None",
) -> int:
    from precast.cli.plans import plan_for
    from precast.runtime import OptionError
    from precast.runtime.prompter import Prompter

    at_most_one({"PROMPT": text, "--prompt": prompt, "--input": input_file})
    at_most_one({"--raw": raw, "--system": system})
    if input_file is not None:
        from precast.cli.batch import answer_file
        from precast.runtime.batch.prompt_file import read_jobs

        jobs = read_jobs(input_file)
    elif output:
        raise OptionError("--output holds the records of --input. Give that too, or redirect the reply with >.")
    engine = replace(engine, lora=arguments.read_lora(lora))
    path = plan_for(plan, quant, in_default_folder=quant is None)
    with _open_engine(path, engine, cluster) as core:
        if input_file is None or not any(job.request for job in jobs):
            core.plan.require_task("generate")
        if core.plan.manifest.task == "generate" and not (raw or system or core.tokenizer.has_chat_template):
            print("note: this model has no chat template, so it continues the text.", file=sys.stderr)
            raw = True
        prompter = Prompter(core, params, raw=raw, system=system, model=plan)
        if input_file is not None:
            return answer_file(prompter, jobs, output)
        if (prompt := prompt if text is None else text) is not None:
            _answer(prompter, prompt, as_json)
        else:
            _chat(prompter, as_json)
    return 0


@contextlib.contextmanager
def _open_engine(path: Path, options: "EngineOptions", cluster: "ClusterOptions | None") -> Iterator["EngineClient"]:
    if cluster:
        from precast.runtime.cluster.api import open_fleet
        from precast.runtime.cluster.client import ClusterClient

        with (
            open_fleet([path], cluster, options, f"run-{os.getpid()}") as fleet,
            contextlib.closing(ClusterClient(path, options, fleet)) as client,
        ):
            yield client
    else:
        from precast.runtime.engine_core import EngineCore

        with contextlib.closing(EngineCore(path, options)) as core:
            yield core


def _answer(prompter: "Prompter", prompt: "str | list[Message]", as_json: bool) -> "Message":
    """Print the answer as it comes, and any reasoning to standard error, so that a pipe gets the answer alone."""
    import msgspec

    reply = prompter.prepare(prompt)
    pieces = []
    thinking = False
    with contextlib.closing(prompter.core.stream(reply.generation)) as stream:
        for piece in map(reply.read, stream):
            pieces.append(piece)
            if as_json:
                continue
            if piece.reasoning:
                thinking = True
                print(piece.reasoning, end="", file=sys.stderr, flush=True)
            if thinking and (piece.text or piece.finish_reason):
                thinking = False
                print("\n", file=sys.stderr, flush=True)
            print(piece.text, end="", flush=True)
    done = reply.join(pieces)
    print(msgspec.json.format(msgspec.json.encode(done), indent=0).decode() if as_json else "", flush=True)
    if done.finish_reason == "length" and prompter.params.max_tokens is None:
        print(f"note: cut off after {len(done.token_ids):,} tokens; see --max-tokens.", file=sys.stderr)
    return done.message


def _chat(prompter: "Prompter", as_json: bool) -> None:
    from precast.runtime import OptionError

    interactive = sys.stdin.isatty()
    if interactive:
        from precast.cli.terminal import read_messages

        lines = read_messages()
    else:
        lines = (line.strip() for line in sys.stdin)
    history: list[Message] = []
    for line in lines:
        if line == "/clear":
            history = []
        elif line:
            turn: list[Message] = [*history, {"role": "user", "content": line}]
            try:
                history = [*turn, _answer(prompter, line if prompter.raw else turn, as_json)]
            except (OptionError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print(f"error: {error} /clear starts again." if str(error) else "", file=sys.stderr)
