"""Large steps, resident page tables, layers split with the CPU, and the self-test, in the emulator."""

import platform
import random
import shutil
from types import SimpleNamespace

import emulated
import gpu_steps
import numpy as np
import pytest
from harness import plan_logits
from large import large_only
from msgspec.structs import replace

from precast.compiler.plan.files import write_manifest
from precast.runtime import SamplingParams
from precast.runtime.engine_core import EngineOptions
from precast.runtime.executor.gpu.page_tables import PageTables
from precast.runtime.executor.step import Segment
from precast.runtime.plan.folder import Plan

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is written for x86-64")

QUANTIZED_TOLERANCE = 0.04  # what 8-bit activations cost the tiny model, were none of them to round alike


def test_a_step_sends_only_the_page_that_is_new(drivers, emulated_int4):
    first, same_page, _, new_page = emulated.on_fake_gpu(
        drivers, "sm_90", gpu_steps.table_traffic, emulated_int4, [797, 798, 799, 800]
    )
    assert (first - same_page, new_page - same_page) == (4 * 50, 4)


def test_the_devices_tables_hold_each_segments_pages_whatever_came_before():
    rng = random.Random(0)
    memory = np.full(10**4, -1, np.int32)

    def upload(address, content):
        memory[address // 4 :][: len(content) // 4] = np.frombuffer(content, np.int32)

    manifest = SimpleNamespace(windows=[6], page_size=4, max_context=64)
    tables = PageTables(SimpleNamespace(allocate=lambda size: 0), manifest, 4)
    sequences = [(0, [], []) for _ in range(6)]
    for _ in range(2000):
        step = []
        for number in rng.sample(range(6), rng.randint(1, 4)):
            start, full, windowed = sequences[number]
            if start > 55 or rng.random() < 0.1:  # it starts again from a prefix of any sequence, or is rolled back
                start, full, windowed = rng.choice(sequences)
                start = rng.randint(0, min(start, 55))
                full, windowed = full[: start // 4], windowed[: start // 4]
            stop = start + rng.choice([1, 1, 1, 7])
            full, windowed = (x + rng.choices(range(9), k=-(-stop // 4) - len(x)) for x in (full, windowed))
            sequences[number] = stop, full, windowed
            first = max(start - 6, 0) // 4
            step.append(Segment(start, [0] * (stop - start), full, 1, window_tables=[(first, windowed[first:])]))
        starts = tables.place(step, 0, SimpleNamespace(upload=upload))
        assert all(len(set(own)) == len(step) for own in starts.values())
        for segment, full, windowed in zip(step, starts["table_starts"], starts["table_starts_6"], strict=True):
            ((first, pages),) = segment.window_tables
            assert memory[full:][: len(segment.page_table)].tolist() == segment.page_table
            assert memory[windowed + first :][: len(pages)].tolist() == pages


@large_only
def test_a_step_takes_2048_tokens_and_1024_sequences(drivers, emulated_int4):
    prompts = [[i % 5, 9] for i in range(1024)]
    params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True)
    tokens, sequences, replies = emulated.on_fake_gpu(
        drivers, "sm_90", gpu_steps.largest_steps, emulated_int4, prompts, params
    )
    assert (tokens, sequences) == (2048, 1024) and replies == [replies[i % 5] for i in range(1024)]
    for prompt, reply in zip(prompts[:5], replies, strict=False):
        logits = plan_logits(emulated_int4, prompt + reply[:1], target="cpu")[1:]
        assert (logits.max(axis=1) - logits[[0, 1], reply] < 0.1).all()


def test_layers_go_to_the_cpu_when_asked_or_when_they_do_not_fit(drivers, emulated_int4):
    gpu, cpu = Plan(emulated_int4).manifest.targets
    plenty, short = 1 << 27, sum(gpu.scratch) + (1 << 16)
    cases = [(plenty, {"gpu_layers": n, "kv_cache_tokens": 64}) for n in (0, 1, 99)] + [(short, {}), (1 << 16, {})]
    found = emulated.on_fake_gpu(drivers, "sm_90", gpu_steps.placements, emulated_int4, cases)
    split = f"cuda-sm90 (1 layer) + {cpu.name} (1 layer)"
    assert [names for names, *_ in found] == [cpu.name, split, "cuda-sm90", split, cpu.name]
    assert [len(warnings) for _, warnings, _ in found] == [0, 0, 0, 1, 1] and "1 of its 2 layers" in found[3][1][0]
    for *_, logits in found[1:]:
        assert np.linalg.norm(logits - found[0][2]) < QUANTIZED_TOLERANCE * np.linalg.norm(logits)


def test_a_plan_with_no_sampler_calls_or_self_test_runs_as_an_earlier_releases_does(drivers, emulated_int4, tmp_path):
    plan = shutil.copytree(emulated_int4, tmp_path / "plan")
    manifest = Plan(plan).manifest
    targets = tuple(replace(x, entries=("step",), calls=None) for x in manifest.targets)
    files = {name: info for name, info in manifest.files.items() if not name.startswith("calls/")}
    write_manifest(plan, replace(manifest, targets=targets, files=files))
    cases = [(1 << 27, {"kv_cache_tokens": 64, "gpu_layers": n}) for n in (None, 1)]
    (target, _, logits), (error, *_) = emulated.on_fake_gpu(drivers, "sm_90", gpu_steps.placements, plan, cases)
    assert target == "cuda-sm90" and "Lower it again" in error
    assert np.linalg.norm(logits - plan_logits(plan, [1, 2, 3], target="cpu")) < QUANTIZED_TOLERANCE * np.linalg.norm(
        logits
    )


def test_a_profile_counts_the_same_work_as_on_the_cpu_and_times_every_kernel(drivers, emulated_int4):
    report = emulated.on_fake_gpu(drivers, "sm_90", gpu_steps.brief_profile, emulated_int4, EngineOptions(), 4, [3])
    expected = gpu_steps.brief_profile(emulated_int4, EngineOptions(gpu_layers=0), 4, [3])
    assert report.machine.target == "cuda-sm90"
    for step, on_cpu in zip(report.steps, expected.steps, strict=True):
        own, other = ({(x.name, x.calls, x.bytes, x.products) for x in one.kernels} for one in (step, on_cpu))
        assert own == other and all(x.ms > 0 for x in step.kernels) and step.share_of_roofline > 0


@pytest.mark.parametrize("kernel", ["attend_", "linear_6", "sample", "feed"])
def test_a_kernel_that_is_wrong_is_named_and_its_target_refused(kernel, drivers, emulated_int4):
    error = emulated.on_fake_gpu(drivers, "sm_90", gpu_steps.refusal_without, emulated_int4, kernel)
    assert f"cuda-sm90 fails its self-test on this machine: the kernel {kernel}" in error and "--target cpu" in error
