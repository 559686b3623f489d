"""What was cached by one compiler is never given to another."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROBE = """
from precast.compiler.cache.entries import Entry
print(Entry("kernels", bytes, "probe").read() is not None)
Entry("kernels", bytes, "probe").write(b"code")
"""


@pytest.fixture
def installed(tmp_path):
    """A copy of Precast that a test may edit."""
    for name in ("compiler", "quantize", "runtime", "targets"):
        source = Path(importlib.util.find_spec(f"precast.{name}").origin).parent
        shutil.copytree(source, tmp_path / "precast" / name, ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "precast"


def is_cached(installed):
    env = {**os.environ, "PYTHONPATH": str(installed.parent), "PRECAST_CACHE_DIR": str(installed.parent / "cache")}
    return subprocess.run([sys.executable, "-c", PROBE], env=env, check=True, capture_output=True).stdout == b"True\n"


def test_the_cache_misses_after_a_change_to_any_file_that_a_build_reads(installed):
    assert not is_cached(installed)
    (installed / "runtime/.notes.py.swp").write_text("an editor's")
    assert is_cached(installed)
    (defining,) = [path for path in installed.rglob("*.py") if "\nPAGE_SIZE = 16" in path.read_text()]
    defining.write_text(defining.read_text().replace("\nPAGE_SIZE = 16", "\nPAGE_SIZE = 32"))
    assert not is_cached(installed)
    (installed / "targets/kernel.h").write_text("#define TILE 8\n")
    assert not is_cached(installed)
