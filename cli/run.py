"""Answer a prompt or a file of prompts, or chat."""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precast.cli import arguments

if TYPE_CHECKING:
    from precast.runtime.prompter import Prompter
    from precast.runtime.text.tokenizer import Message

SAMPLING = {
    "max_tokens": (int, "the longest reply (default: 1024, or what the context leaves)"),
    "temperature": (float, "0 always takes the likeliest token (default: the model's, or else 0)"),
    "top_k": (int, "sample among this many tokens"),
    "top_p": (float, "sample among the likeliest tokens that hold this much probability"),
    "min_p": (float, "drop tokens below this share of the likeliest one's probability"),
    "repetition_penalty": (float, "above 1, discourage tokens in the prompt or the reply"),
    "presence_penalty": (float, "subtracted from the logit of each token in the reply"),
    "frequency_penalty": (float, "subtracted once for each time that a token is in the reply"),
    "seed": (int, "make sampling repeatable"),
    "logprobs": (int, "with JSON output, report log-probabilities and this many alternatives"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN|MODEL", help="a plan, or a model to compile first")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("text", metavar="PROMPT", nargs="?", help="the same as --prompt")
    source.add_argument("-p", "--prompt", metavar="TEXT", help="with neither this nor --input, chat")
    source.add_argument("--input", metavar="FILE", help="prompts as text, JSON Lines, JSON, CSV or TSV")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the records of --input here, resuming")
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    style.add_argument("--system", metavar="TEXT", help="a system message")
    arguments.add_json(parser)
    group = parser.add_argument_group("sampling")
    for name, (kind, text) in SAMPLING.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "X", help=text)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the reply before this; may be repeated")
    group.add_argument("--ignore-eos", action="store_true", default=None, help="go on past the model's end token")
    shape = parser.add_argument_group("structured output").add_mutually_exclusive_group()
    shape.add_argument("--json-schema", type=_schema, metavar="FILE|JSON", help="reply with JSON that fits this")
    shape.add_argument("--regex", metavar="PATTERN", help="reply with text that matches this")
    shape.add_argument("--choice", action="append", dest="choices", metavar="TEXT", help="reply with one of these")
    arguments.add_engine_options(parser)


def run(args: argparse.Namespace) -> int:
    from precast.runtime import OptionError, SamplingParams
    from precast.runtime.batch.prompt_file import read_jobs
    from precast.runtime.core import Core
    from precast.runtime.prompter import Prompter

    if args.output and args.input is None:
        raise OptionError("--output holds the records of --input. Give that too, or redirect the reply with >.")
    names = (*SAMPLING, "stop", "ignore_eos", "json_schema", "regex", "choices")
    params = SamplingParams(**{name: value for name in names if (value := getattr(args, name)) is not None})
    jobs = None if args.input is None else read_jobs(args.input)
    with contextlib.closing(Core(_plan_for(args.plan), arguments.engine_options(args))) as core:
        raw = args.raw or not (core.tokenizer.has_chat_template or args.system)
        if raw and not args.raw:
            print("note: this model has no chat template, so it continues the text.", file=sys.stderr)
        prompter = Prompter(core, params, raw=raw, system=args.system)
        if jobs is not None:
            from precast.cli.batch import answer_file

            return answer_file(prompter, jobs, args.output)
        if (prompt := args.prompt if args.text is None else args.text) is not None:
            _answer(prompter, prompt, args.json)
        else:
            _chat(prompter, args.json)
    return 0


def _schema(given: str) -> Any:
    from precast.runtime import OptionError
    from precast.runtime.text.encoding import decode_text, require_text

    try:
        if given.lstrip().startswith("{"):
            return json.loads(given)
        return json.loads(require_text(decode_text(Path(given).read_bytes()), given, "json_schema"))
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {given}: {error.strerror}") from None
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"the schema is not valid JSON: {error}") from None


def _plan_for(name: str) -> Path:
    from precast.runtime.plan import is_plan

    path = Path(name)
    if (
        is_plan(path)
        or not importlib.util.find_spec("precast.compiler")
        or (path.parts[:1] == ("artifacts",) and not path.exists())
    ):
        return path
    from precast.compiler.replan import ensure_plan

    return ensure_plan(name)


def _answer(prompter: "Prompter", prompt: "str | list[Message]", as_json: bool) -> str:
    from precast.runtime.results import join_pieces

    generation, pieces = prompter.prepare(prompt), []
    with contextlib.closing(prompter.core.stream(generation)) as stream:
        for piece in stream:
            pieces.append(piece)
            if not as_json:
                print(piece.text, end="", flush=True)
    reply = join_pieces(pieces, generation.num_prompt_tokens, generation.num_cached_tokens)
    print(json.dumps(dataclasses.asdict(reply), ensure_ascii=False) if as_json else "", flush=True)
    if reply.finish_reason == "length" and prompter.params.max_tokens is None:
        print(f"note: cut off after {len(reply.token_ids):,} tokens; see --max-tokens.", file=sys.stderr)
    return reply.text


def _chat(prompter: "Prompter", as_json: bool) -> None:
    from precast.runtime import OptionError

    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing)
        print("Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves.", file=sys.stderr)
    history: list[Message] = []
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/clear":
            history = []
        elif line:
            turn: list[Message] = [*history, {"role": "user", "content": line}]
            try:
                reply = _answer(prompter, line if prompter.raw else turn, as_json)
                history = [*turn, {"role": "assistant", "content": reply}]
            except (OptionError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print(f"error: {error} /clear starts again." if str(error) else "", file=sys.stderr)
