"""An engine among other programs: files that change under it, memory that is not there, and forks."""

import re
import shutil
import subprocess
import sys

import msgspec
import pytest

from precast.runtime import Engine, OptionError
from precast.runtime.plan.manifest import Manifest
from precast.runtime.system import hardware
from precast.runtime.system.hardware import Needs

OVERWRITTEN = """
import subprocess, sys
from precast.runtime import Engine

plan, command, lease = sys.argv[1:]
writer = open(f"{plan}/weights/panels.bin", "r+b") if lease == "no" else None  # a file open for writing has no lease
with Engine(plan, prefix_cache=False) as engine:
    before = engine.logits("Hello")
    process = subprocess.Popen(command, shell=True, cwd=plan)
    while process.poll() is None:
        assert (engine.logits("Hello") == before).all()
    assert process.returncode == 0 and (engine.logits("Hello") == before).all()
"""

FORKED = """
import os, signal, sys
from precast.runtime import Engine, EngineError, SamplingParams

with Engine(sys.argv[1]) as engine:
    stream = engine.stream("a", SamplingParams(max_tokens=900, ignore_eos=True))
    next(stream)
    if os.fork() == 0:
        signal.alarm(30)
        for use in (lambda: engine.generate("a"), lambda: list(stream)):
            try:
                use()
            except EngineError as error:
                print(error, flush=True)
        engine.close()
        with Engine(sys.argv[1]) as own:
            print(len(own.logits([1, 2])), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0 and len(list(stream)) == 899
"""


def python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("command", "lease"),
    [
        ("cp -r ../twin/. .", "yes"),
        ("dd if=/dev/urandom of=weights/panels.bin bs=4k count=16 conv=notrunc", "yes"),
        (": > weights/panels.bin", "yes"),
        (": > weights/panels.bin", "no"),
    ],
)
def test_an_engine_goes_on_with_the_plan_that_it_loaded(tiny_plan, tmp_path, command, lease):
    shutil.copytree(tiny_plan(), tmp_path / "twin")
    python(OVERWRITTEN, shutil.copytree(tiny_plan(), tmp_path / "plan"), command, lease)


def test_an_engine_used_after_a_fork_says_so(tiny_plan):
    assert python(FORKED, tiny_plan()).splitlines() == [
        *["An Engine does not survive a fork. Open a new one in this process."] * 2,
        "2",
    ]


def test_a_cache_larger_than_the_memory_is_refused_with_what_would_fit(tiny_plan, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 50 << 20)
    with pytest.raises(OptionError, match="Lower --kv-cache-tokens") as refusal:
        Engine(tiny_plan(), kv_cache_tokens=5_000_000)
    fitting = int(re.search(r"holds ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    Engine(tiny_plan(), kv_cache_tokens=fitting).close()
    with pytest.raises(OptionError):
        Engine(tiny_plan(), kv_cache_tokens=fitting + 1)


def test_passing_over_a_gpu_target_is_explained(tiny_plan, tmp_path, caplog):
    path = shutil.copytree(tiny_plan(), tmp_path / "plan") / "plan.json"
    manifest = Manifest.decode(path.read_bytes(), "")
    (cpu,) = manifest.targets
    gpu = msgspec.structs.replace(cpu, name="rocm-gfx000", needs=Needs(cpu.needs.architecture, (), "gfx000"))
    path.write_bytes(msgspec.structs.replace(manifest, targets=(gpu, cpu)).encode())
    Engine(path.parent, target="cpu").close()
    assert not caplog.text
    Engine(path.parent).close()
    assert f"on the CPU, as {cpu.name}: rocm-gfx000 needs an AMD gfx000 GPU, and" in caplog.text


def test_a_plan_loads_under_a_python_that_has_no_memfd_create(tiny_plan):
    script = "import os, sys; del os.memfd_create; from precast.runtime import Engine; Engine(sys.argv[1]).logits('a')"
    subprocess.run([sys.executable, "-c", script, tiny_plan()], check=True)
