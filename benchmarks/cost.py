"""What a plan costs: the time and memory to compile it, the memory to run it, and its speed beside a busy core."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from precast.runtime import Engine, SamplingParams
from precast.runtime.plan.summary import summarize

MB = 1e6


def peak_resident_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def decode_rate(engine: Engine) -> float:
    start = time.perf_counter()
    engine.generate([[1]], SamplingParams(max_tokens=128, temperature=0, ignore_eos=True))
    return 128 / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="already downloaded, if it is a hub name")
    parser.add_argument("--quant", default="int4")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plan, start = Path(folder) / "plan", time.perf_counter()
        command = [Path(sys.executable).with_name("precast"), "compile", args.model, "--quant", args.quant, "-o", plan]
        subprocess.run(
            command, check=True, capture_output=True, env={**os.environ, "PRECAST_CACHE_DIR": f"{folder}/cache"}
        )
        peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        print(f"compile: {time.perf_counter() - start:.1f} s, {peak / MB:.0f} MB")

        summary = summarize(plan)
        with Engine(plan, prefix_cache=False) as engine:
            # 256 requests that end one after another give a step of every size, each wanting all of its logits.
            params = [SamplingParams(max_tokens=count, seed=0, ignore_eos=True) for count in range(1, 257)]
            engine.generate([[1]] * 256, params)
            in_use = max((257 - length) * -(-length // 16) * 16 for length in range(1, 257))
            rest = peak_resident_bytes() - summary["weight_bytes"] - in_use * summary["kv_bytes_per_token"]
            print(f"peak resident memory beyond weights and KV in use: {rest / MB:.0f} MB")

            idle = decode_rate(engine)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
                try:
                    print(f"decode beside a busy process: {decode_rate(engine) / idle:.2f} of {idle:.0f} tokens/s")
                finally:
                    hog.kill()


if __name__ == "__main__":
    main()
