"""Arguments that several commands share."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from precast.runtime.core import EngineOptions


def add_model(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    text = "a hub name, a checkpoint folder or an ONNX file" + (
        " (default: every plan in precast.toml)" if optional else ""
    )
    parser.add_argument("model", metavar="MODEL", nargs="?" if optional else None, help=text)
    parser.add_argument("--revision", help="the branch, tag or commit of a hub model")


def add_quant(parser: argparse.ArgumentParser, default: str, more: str = "") -> None:
    parser.add_argument("--quant", help=f"none, int8, int4 or fp8{more} (default: {default})")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: the nearest precast.toml")


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_api_key(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--api-key",
        default=os.environ.get("PRECAST_API_KEY"),
        metavar="KEY",
        help=f"{purpose} (or set PRECAST_API_KEY)",
    )


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine")
    group.add_argument("--target", help="which of the plan's targets to run (default: the fastest that can)")
    group.add_argument("--threads", type=int, metavar="N", help="default: the physical cores available")
    group.add_argument("--max-context", type=int, metavar="N", help="the most tokens in a prompt and its reply")
    group.add_argument("--kv-cache-tokens", type=int, metavar="N", help="room for all running requests together")
    group.add_argument("--no-prefix-cache", action="store_true", help="never reuse work from earlier prompts")
    group.add_argument("--speculate", choices=["ngram"], help="guess the next tokens from the text so far")
    group.add_argument("--draft", metavar="PLAN", help="guess the next tokens with this smaller model")


def engine_options(args: argparse.Namespace) -> "EngineOptions":
    from precast.runtime.core import EngineOptions

    return EngineOptions(
        target=args.target,
        threads=args.threads,
        max_context=args.max_context,
        kv_cache_tokens=args.kv_cache_tokens,
        prefix_cache=not args.no_prefix_cache,
        speculate=args.speculate,
        draft=args.draft,
    )
