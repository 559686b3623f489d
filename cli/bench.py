"""Measure latency and throughput, of a plan or of an OpenAI-compatible server."""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable
from pathlib import Path

from precast.cli import arguments, display

URL_SCHEMES = ("http://", "https://")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError
        return value

    return positive_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _positive(int)
    parser.add_argument("subject", metavar="PLAN|URL", help="a plan, or a base URL such as http://127.0.0.1:8000/v1")
    load = parser.add_mutually_exclusive_group()
    load.add_argument("--concurrency", type=count, nargs="+", default=[1, 4, 16], metavar="N", help="default: 1 4 16")
    load.add_argument("--rate", type=_positive(float), nargs="+", metavar="R", help="arrivals a second")
    parser.add_argument("--requests", type=count, metavar="N", help="at each level (default: enough for the level)")
    parser.add_argument("--warmup", type=int, choices=range(1001), default=1, metavar="N", help="requests (default: 1)")
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt-tokens", type=count, default=128, metavar="N", help="made up (default: 128)")
    prompts.add_argument("--input", metavar="FILE", help="your own prompts, as for `precast run`")
    parser.add_argument("--output-tokens", type=count, default=64, metavar="N", help="default: 64")
    parser.add_argument("--raw", action="store_true", help="send text to continue, rather than chat messages")
    parser.add_argument("--seed", type=int, help="repeat the same made-up prompts")
    parser.add_argument("--model", help="for a URL (default: the first that it lists)")
    arguments.add_api_key(parser, "for a URL, send this key")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with charts")
    parser.add_argument("--profile", action="store_true", help="time each kernel of a CPU plan, against its limit")
    arguments.add_json(parser)
    arguments.add_engine_options(parser)


def run(args: argparse.Namespace) -> int:
    return _profile(args) if args.profile else _apply_loads(args)


def _profile(args: argparse.Namespace) -> int:
    from precast.runtime.bench import report
    from precast.runtime.bench.profile import profile_plan
    from precast.runtime.errors import OptionError

    if args.subject.startswith(URL_SCHEMES):
        raise OptionError("--profile times the kernels of a plan. Give its folder rather than a URL.", field="profile")
    for name in ("rate", "requests", "input", "html", "speculate", "draft"):
        if getattr(args, name, None):
            raise OptionError(f"--profile times single steps, so --{name} has no effect. Leave it out.", field=name)
    found = profile_plan(args.subject, arguments.engine_options(args), args.prompt_tokens, args.concurrency)
    if args.json:
        display.print_json(found)
        return 0
    print(report.heading(found))
    for step in found["steps"]:
        print(f"\n{report.step_heading(step)}")
        display.print_table(report.kernel_table(step))
    return 0


def _apply_loads(args: argparse.Namespace) -> int:
    from precast.runtime.bench import report, workload
    from precast.runtime.bench.clients import ServerClient
    from precast.runtime.bench.load import Load
    from precast.runtime.bench.run import benchmark_plan, run_benchmark
    from precast.runtime.core import Core, EngineOptions
    from precast.runtime.errors import OptionError

    if args.html and (args.html.is_dir() or not args.html.parent.is_dir()):
        raise OptionError(f"Cannot write {args.html}. Name a file in a folder that exists.", field="html")
    loads = (
        [Load("rate", rate) for rate in args.rate] if args.rate else [Load("concurrency", n) for n in args.concurrency]
    )
    if args.input:
        queries = workload.file_queries(args.input, args.output_tokens, raw=args.raw)
    else:
        queries = workload.made_up_queries(args.prompt_tokens, args.output_tokens, args.seed, raw=args.raw)
    options, amounts = arguments.engine_options(args), {"requests": args.requests, "warmup": args.warmup}
    if args.subject.startswith(URL_SCHEMES):
        if options != EngineOptions():
            raise OptionError("The engine's options do not reach a server. Give them to `precast serve`.")
        found = run_benchmark(ServerClient(args.subject, args.model, args.api_key), queries, loads, **amounts)
    else:
        with contextlib.closing(Core(args.subject, options)) as core:
            found = benchmark_plan(core, queries, loads, **amounts)

    if args.json:
        display.print_json(found)
    else:
        print(report.heading(found))
        display.print_table(report.table(found))
        for note in found["notes"]:
            print(f"note: {note}")
    if args.html:
        args.html.write_text(report.html(found), encoding="utf-8")
    if error := next((result["first_error"] for result in found["results"] if result["failed"]), None):
        print(f"error: some requests failed. The first: {error}", file=sys.stderr)
    return 1 if error else 0
