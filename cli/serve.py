"""Serve a plan behind the OpenAI API."""

import argparse
import os

from precast.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes any free port")
    parser.add_argument(
        "--api-key", action="append", metavar="KEY", help="require this key; may be repeated (or set PRECAST_API_KEY)"
    )
    parser.add_argument("--allow-anonymous", action="store_true", help="serve other machines with no key")
    parser.add_argument(
        "--allowed-origin", action="append", metavar="ORIGIN", help="let this site's pages in; may be repeated"
    )
    parser.add_argument("--allowed-host", action="append", metavar="NAME", help="answer to this name; may be repeated")
    parser.add_argument("--max-queue", type=int, default=1024, metavar="N", help="unfinished sequences (default: 1024)")
    parser.add_argument("--drain-seconds", type=int, default=30, metavar="N", help="after SIGTERM (default: 30)")
    arguments.add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    from precast.runtime.server.access import Access
    from precast.runtime.server.serve import serve

    key = os.environ.get("PRECAST_API_KEY")
    access = Access(
        api_keys=tuple(args.api_key or ([] if key is None else [key])),
        allow_anonymous=args.allow_anonymous,
        allowed_origins=tuple(args.allowed_origin or ()),
        allowed_hosts=tuple(args.allowed_host or ()),
    )
    serve(
        args.plan,
        arguments.engine_options(args),
        access,
        host=args.host,
        port=args.port,
        max_queue=args.max_queue,
        drain_seconds=args.drain_seconds,
    )
