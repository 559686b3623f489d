"""Ways of driving the product that several test files use."""

import subprocess
import sys
from pathlib import Path

from precast.runtime import Engine
from precast.targets.catalog import resolve_targets

PRECAST = Path(sys.executable).with_name("precast")
(HOST_TARGET,) = resolve_targets(["cpu"])
OTHER_TARGET = "cpu-avx2" if HOST_TARGET.startswith("cpu-avx512") else "cpu-portable"  # which runs here too


def precast(*arguments, **options):
    return subprocess.run([PRECAST, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def plan_logits(plan, tokens, **options):
    with Engine(plan, **options) as engine:
        return engine.logits(tokens)


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
