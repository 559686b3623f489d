"""On a GPU: verify plans, time them and sweep tile settings. Exits 1 if anything is wrong, fails or is left out.

It runs from the folder that `bundle.py` archives, and needs nothing installed. PyTorch is timed too if it is there.
Each job has a process of its own, since a GPU's fault ends all work in one. So the check goes on past any failure.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
PYTHON_VERSION = HERE / "python-version"  # that the bundle's wheels are for
JOB_SECONDS = 90


def list_jobs(folder):
    """Return each job's kind and plan, the most telling first."""
    small, real, sweep, timed = (
        [(kind, path.parent) for path in sorted(folder.glob(f"{kind}/*/plan.json"))]
        for kind in ("small", "real", "sweep", "timed")
    )
    timed.sort(key=lambda job: job[1].name != "int4")
    pytorch = [("pytorch", plan) for _, plan in timed[:1] if importlib.util.find_spec("torch")]
    return small + real + timed[:1] + sweep + timed[1:] + pytorch


def why_it_cannot_start(plan):
    """Return what this machine lacks for any job to run, and how to make a bundle that suits it, or None."""
    own = "{}.{}".format(*sys.version_info)
    if PYTHON_VERSION.exists() and (wanted := PYTHON_VERSION.read_text()) != own:
        return f"This bundle is for Python {wanted}. Run it with that, or make it again with --python {own}."
    from precast.runtime.plan.folder import Plan

    unmet = {x.name: x.needs.unmet() for x in Plan(plan).manifest.targets if x.needs.gpu}
    reasons = "; ".join(f"{name} {reason}" for name, reason in unmet.items())
    return f"{reasons}. For another GPU, make the bundle with --target NAME." if all(unmet.values()) else None


def run_job(kind, plan, sizes, seconds):
    if seconds <= 0:
        return {"error": "there was no time left"}
    with tempfile.TemporaryDirectory() as scratch:  # so that a job which is killed leaves no weights behind
        command = [sys.executable, HERE / "jobs.py", kind, plan, sizes]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=seconds, env={**os.environ, "TMPDIR": scratch}
            )
        except subprocess.TimeoutExpired:
            return {"error": f"it took over {seconds:.0f} seconds"}
    if done.returncode:
        return {"error": f"exit status {done.returncode}: {done.stderr.strip()[-600:]}"}
    return json.loads(done.stdout.splitlines()[-1])


def fastest_settings(results):
    """Return, for each swept step, the milliseconds of every right choice of tiles, fastest first."""
    steps = {}
    for name, result in results.items():
        for step, kernels in result["ms"].items() if result.get("right") and "ms" in result else ():
            steps.setdefault(step, {})[name.partition("/")[2]] = sum(kernels.values())
    return {step: dict(sorted(times.items(), key=lambda item: item[1])) for step, times in steps.items()}


def show(name, result):
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.3g}"))
    print(json.dumps({name: rounded}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", default=HERE)
    parser.add_argument("--only", default="", help="run the jobs whose names start with this, such as sweep")
    parser.add_argument("--seconds", type=float, default=450, help="for all of the jobs together (default: 450)")
    parser.add_argument("--sizes", default="{}", help="JSON that changes fields of `Sizes` in jobs.py")
    parser.add_argument("-o", "--output", type=Path, help="also write every figure to this file")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    jobs = list_jobs(args.folder)
    if jobs and (reason := why_it_cannot_start(jobs[0][1])):
        raise SystemExit(reason)
    results = {}
    for kind, plan in jobs:
        if (name := f"{kind}/{plan.name}").startswith(args.only):
            start = time.monotonic()
            results[name] = run_job(kind, plan, args.sizes, min(JOB_SECONDS, deadline - start))
            results[name]["seconds"] = time.monotonic() - start
            show(name, {key: value for key, value in results[name].items() if key != "ms"})
            if args.output:
                args.output.write_text(json.dumps(results, indent=1))
    show("tiles, ms a step", fastest_settings(results))
    failed = [name for name, result in results.items() if "error" in result or not result.get("right", True)]
    show("failed", failed)
    return int(bool(failed) or not results)


if __name__ == "__main__":
    raise SystemExit(main())
