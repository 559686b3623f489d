"""Kill a run of many prompts several times, and check that its output ends with each id once."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PRECAST = Path(sys.executable).with_name("precast")


def count_lines(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.exists() else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", help="a tiny one will do")
    parser.add_argument("--prompts", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prompts, replies = Path(folder, "prompts.csv"), Path(folder, "replies.jsonl")
        ids = [f"p{number}" for number in range(args.prompts)]
        prompts.write_text("id,prompt,max_tokens\n" + "".join(f"{id},{id},{1 + n % 4}\n" for n, id in enumerate(ids)))
        command = [PRECAST, "run", args.plan, "--raw", "--threads", "1", "--input", prompts, "--output", replies]
        kept: set[bytes] = set()
        for kill in range(1, args.kills + 1):
            with subprocess.Popen(command) as process:
                while process.poll() is None and count_lines(replies) < args.prompts * kill // (args.kills + 1):
                    time.sleep(0.2)
                process.kill()
            if process.returncode != -signal.SIGKILL:
                sys.exit("The run ended before it could be killed. Give more prompts.")
            kept.update(replies.read_bytes().split(b"\n")[:-1])
            print(f"Killed at {count_lines(replies):,} records.", flush=True)
        subprocess.run(command, check=True)
        lines = replies.read_bytes().splitlines()
    each_once = [json.loads(line)["id"] for line in lines] == ids
    lost = len(kept - set(lines))
    print(f"{len(lines):,} records; each id once and in order: {each_once}; lost or changed: {lost}.")
    return int(not each_once or lost > 0)


if __name__ == "__main__":
    sys.exit(main())
