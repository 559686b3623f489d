import os
import subprocess
import sys

import numpy as np
import pytest
import tiny
from harness import plan_logits

from precast.runtime.executor.cpu.threads import ThreadPool
from precast.runtime.system import hardware


def test_threads_follow_the_affinity_mask(tiny_plan):
    script = f"from precast.runtime import Engine; print(Engine({str(tiny_plan())!r})._core.loop.executor.pool.count)"
    one_cpu = {min(os.sched_getaffinity(0))}
    result = subprocess.check_output(
        [sys.executable, "-c", script], preexec_fn=lambda: os.sched_setaffinity(0, one_cpu)
    )
    assert int(result) == 1


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_follow_a_containers_quota(membership, files, expected, tmp_path, monkeypatch):
    for name, content in {"self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(hardware, "PROC", tmp_path)
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(10000, 10016)))
    assert hardware.usable_cpus() == expected


def test_a_thread_that_never_gets_a_core_holds_nobody_up(tiny_plan, monkeypatch):
    expected = plan_logits(tiny_plan(), tiny.TOKENS, threads=1)
    assert np.array_equal(plan_logits(tiny_plan(), tiny.TOKENS, threads=16), expected)
    monkeypatch.setattr(ThreadPool, "_work", lambda self, number: None)
    assert np.array_equal(plan_logits(tiny_plan(), tiny.TOKENS, threads=4), expected)
