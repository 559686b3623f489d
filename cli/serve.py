"""Serve a plan behind the OpenAI API."""

import argparse

from precast.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes any free port")
    arguments.add_api_key(parser, "require this key")
    parser.add_argument("--max-queue", type=int, default=1024, metavar="N", help="unfinished sequences (default: 1024)")
    parser.add_argument("--drain-seconds", type=int, default=30, metavar="N", help="after SIGTERM (default: 30)")
    arguments.add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    from precast.runtime.server.serve import serve

    serve(
        args.plan,
        arguments.engine_options(args),
        host=args.host,
        port=args.port,
        api_key=args.api_key,
        max_queue=args.max_queue,
        drain_seconds=args.drain_seconds,
    )
