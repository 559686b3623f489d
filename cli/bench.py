"""Measure latency and throughput, of a plan, a model or an OpenAI-compatible server."""

import contextlib
import math
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from precast.cli import arguments, display
from precast.cli.parsing import at_most_one, option_group

if TYPE_CHECKING:
    from precast.runtime.bench.results import LoadReport
    from precast.runtime.engine_client import EngineOptions

HUB_PAGE = re.compile(r"https?://(www\.)?(huggingface|hf)\.co/(?!.*\bv1/?$)")
DEFAULT_CONCURRENCY = [1, 4, 16]
DEFAULT_PROMPT_TOKENS = 128


def _require_positive(rates: list[float] | None) -> list[float] | None:
    if not all(0 < rate < math.inf for rate in rates or ()):
        raise BadParameter("each must be a number above 0.")
    return rates


@option_group("engine", arguments.engine_options)
def command(
    subject: Annotated[
        str, Argument(metavar="PLAN|MODEL|URL", help="A plan, a model, or a base URL such as http://127.0.0.1:8000/v1.")
    ],
    quant: arguments.Quant = None,
    concurrency: Annotated[
        list[int] | None, Option(min=1, metavar="N...", help="Requests at once; by default 1 4 16.")
    ] = None,
    rate: Annotated[
        list[float] | None, Option(callback=_require_positive, metavar="R...", help="Arrivals a second.")
    ] = None,
    requests: Annotated[int | None, Option(min=1, metavar="N", help="At each level; by default enough.")] = None,
    warmup: Annotated[int, Option(min=0, max=1000, metavar="N", help="Requests that are not counted.")] = 1,
    prompt_tokens: Annotated[int | None, Option(min=1, metavar="N", help="Made up; by default 128.")] = None,
    input_file: Annotated[
        str | None, Option("--input", metavar="FILE", help="Your own prompts, as for `precast run`.")
    ] = None,
    output_tokens: Annotated[int, Option(min=1, metavar="N", help="The length of each reply.")] = 64,
    raw: Annotated[bool, Option("--raw", help="Send text to continue, rather than chat messages.")] = False,
    seed: Annotated[int | None, Option(metavar="N", help="Repeat the same made-up prompts.")] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="For a URL; by default the first that it lists.")] = None,
    api_key: Annotated[
        str | None, Option(envvar="PRECAST_API_KEY", metavar="KEY", help="For a URL, send this key.")
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a report with charts.")] = None,
    profile: Annotated[bool, Option("--profile", help="Time each kernel, against its roofline.")] = False,
    as_json: arguments.Json = False,
    *,
    engine: "EngineOptions",
) -> int:
    from precast.cli.plans import plan_for
    from precast.runtime.bench import workload
    from precast.runtime.bench.load import Load
    from precast.runtime.bench.run import benchmark_plan, benchmark_server
    from precast.runtime.engine_client import EngineOptions
    from precast.runtime.engine_core import EngineCore
    from precast.runtime.errors import OptionError

    at_most_one({"--concurrency": concurrency, "--rate": rate})
    at_most_one({"--prompt-tokens": prompt_tokens, "--input": input_file})
    concurrency = concurrency or DEFAULT_CONCURRENCY
    prompt_tokens = prompt_tokens or DEFAULT_PROMPT_TOKENS
    if profile:
        _refuse_with_profile(
            rate=rate, requests=requests, input=input_file, html=html, speculate=engine.speculate, draft=engine.draft
        )
        if _is_server(subject):
            raise OptionError("--profile times a plan's kernels. Give its folder rather than a URL.", field="profile")
        return _profile(plan_for(subject, quant), engine, prompt_tokens, concurrency, as_json)

    if html and (html.is_dir() or not html.parent.is_dir()):
        raise OptionError(f"Cannot write {html}. Name a file in a folder that exists.", field="html")
    loads = [Load("rate", level) for level in rate] if rate else [Load("concurrency", level) for level in concurrency]
    if input_file:
        queries = workload.file_queries(input_file, output_tokens, raw=raw)
    else:
        queries = workload.made_up_queries(prompt_tokens, output_tokens, seed, raw=raw)
    if _is_server(subject):
        from precast.runtime.bench.server_client import ServerClient

        if quant or engine != EngineOptions():
            raise OptionError("--quant and the engine's options do not reach a server. Give them to `precast serve`.")
        client = ServerClient(subject, model, api_key)
        found = benchmark_server(client, queries, loads, requests=requests, warmup=warmup)
    else:
        with contextlib.closing(EngineCore(plan_for(subject, quant), engine)) as core:
            core.plan.require_task("generate")
            found = benchmark_plan(core, queries, loads, requests=requests, warmup=warmup)
    return _report(found, html, as_json)


def _is_server(subject: str) -> bool:
    """Return whether this is a URL, other than that of a model's page on the hub."""
    return subject.startswith(("http://", "https://")) and not HUB_PAGE.match(subject)


def _refuse_with_profile(**given: object) -> None:
    from precast.runtime.errors import OptionError

    if name := next((name for name, value in given.items() if value), None):
        raise OptionError(f"--profile times single steps, so --{name} has no effect. Leave it out.", field=name)


def _profile(plan: Path, engine: "EngineOptions", prompt_tokens: int, concurrency: list[int], as_json: bool) -> int:
    import msgspec

    from precast.runtime.bench import tables
    from precast.runtime.bench.profile import profile_plan

    found = profile_plan(plan, engine, prompt_tokens, concurrency)
    if as_json:
        display.print_json(msgspec.to_builtins(found))
        return 0
    print(tables.heading(found))
    for step in found.steps:
        print(f"\n{tables.step_heading(step)}")
        display.print_table(tables.kernel_table(step))
    return 0


def _report(found: "LoadReport", html: Path | None, as_json: bool) -> int:
    import msgspec

    from precast.runtime.bench import tables
    from precast.runtime.bench.page import render_page

    if as_json:
        display.print_json(msgspec.to_builtins(found))
    else:
        print(tables.heading(found))
        display.print_table(tables.load_table(found))
        for note in found.notes:
            print(f"note: {note}")
    if html:
        html.write_text(render_page(found), encoding="utf-8")
    if error := next((result.first_error for result in found.results if result.failed), None):
        print(f"error: some requests failed. The first: {error}", file=sys.stderr)
    return 1 if error else 0
