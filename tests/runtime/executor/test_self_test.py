"""The self-test on a CPU, where this machine's target stands in for Arm's."""

import ctypes
import shutil
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import qemu
from emulated import LARGE
from harness import snapshot

from precast.compiler import compile_model
from precast.compiler.plan.files import write_files, write_manifest
from precast.runtime import Engine, PlanError
from precast.runtime.executor.cpu.memory import HostMemory
from precast.runtime.executor.self_test import TOLERANCE, SelfTest, worst_error
from precast.runtime.plan.calls import CallList
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import FileInfo
from precast.runtime.plan.self_test import FILE, Case, from_bfloat16, to_bfloat16
from precast.runtime.system.hardware import Needs
from precast.targets.catalog import NEEDS


@pytest.fixture
def as_if_on_arm(monkeypatch):
    monkeypatch.setattr(Needs, "is_self_tested", True)


@pytest.fixture
def plan(tiny_plan, tmp_path, request):
    original = tiny_plan()
    request.getfixturevalue("as_if_on_arm")
    return compile_model(original, tmp_path / "plan")


def read_cases(path):
    return msgspec.msgpack.decode((path / FILE).read_bytes(), type=list[Case])


def test_gpus_and_arm_prove_themselves():
    tested = {name for name, needs in NEEDS.items() if needs.is_self_tested}
    assert tested == {name for name in NEEDS if not name.startswith("cpu-")} | {"cpu-arm64"}


def test_every_kernel_has_a_case_and_the_cases_are_the_same_on_any_number_of_threads(plan, tmp_path, monkeypatch):
    calls = CallList.of(opened := Plan(plan), opened.choose_target())
    covered = {call.kernel for case in read_cases(plan) for call in calls.operations[case.operations[-1]]}
    assert covered == {call.kernel for own in calls.operations for call in own}
    Engine(plan).close()
    monkeypatch.setattr("precast.runtime.system.hardware.usable_cpus", lambda: 3)
    again = compile_model(plan, tmp_path / "again")
    assert snapshot(again)[FILE] == snapshot(plan)[FILE]


def test_any_kernel_whose_results_differ_is_named(plan, tmp_path):
    calls = CallList.of(opened := Plan(plan), opened.choose_target())
    for number, case in enumerate(read_cases(plan)):
        cases = read_cases(plan)
        expected = cases[number].phases[-1].expected
        expected[case.outputs[-1]] = to_bfloat16(1.5 * from_bfloat16(expected[case.outputs[-1]]))
        changed = shutil.copytree(plan, tmp_path / str(number))
        write_files(changed, {FILE: (content := msgspec.msgpack.encode(cases))})
        files = {**opened.manifest.files, FILE: FileInfo.of(content)}
        write_manifest(changed, msgspec.structs.replace(opened.manifest, files=files))
        kernel = calls.operations[case.operations[-1]][-1].kernel
        with pytest.raises(PlanError, match=rf"the kernel {kernel} is off by \d\d%.*--target cpu-portable"):
            Engine(changed)


@pytest.mark.skipif(not (LARGE and qemu.AVAILABLE), reason="set PRECAST_LARGE_TESTS=1, with qemu-aarch64")
def test_arms_own_kernels_pass_under_qemu(tiny_plan, tmp_path):
    plan = Plan(compile_model(tiny_plan(), tmp_path / "plan", targets=["cpu-arm64"]))
    target = next(x for x in plan.manifest.targets if x.name == "cpu-arm64")
    qemu.build_host(tmp_path / "host")
    called = set()
    with closing(qemu.ArmKernels(plan.path / target.library, tmp_path / "host")) as arm:

        def call(name, *tensors):
            called.add(name)
            arm._run(name, list(map(writable, tensors)))

        library = SimpleNamespace(module=SimpleNamespace(get_function=lambda name, _: partial(call, name)))
        stored = np.fromfile(plan.path / plan.manifest.layouts[target.layout].file, np.uint8)
        SelfTest(plan, target).run(library, stored, HostMemory())
    assert called == {call.kernel for calls in CallList.of(plan, target).operations for call in calls}


def writable(tensor):
    array = np.from_dlpack(tensor)
    return np.ndarray(array.shape, array.dtype, (ctypes.c_char * array.nbytes).from_address(array.ctypes.data))


def test_the_tolerance_passes_8_bit_noise_and_fails_a_swapped_lane_or_one_wrong_panel():
    rng = np.random.default_rng(0)
    expected = (rng.normal(size=4096) * rng.normal(size=4096)).astype(np.float32)
    assert worst_error(expected, expected + rng.normal(scale=0.06, size=(4, 4096)), expected) < TOLERANCE
    swapped = expected.reshape(-1, 32)[:, [1, 0, *range(2, 32)]]
    for wrong in (swapped, np.append(expected[:-32], np.zeros(32)), np.append(expected[:-1], np.nan)):
        assert not worst_error(expected, np.append(expected, wrong), expected) < TOLERANCE
