"""A plan that cannot be trusted to run is refused before any of its code loads."""

import shutil

import msgspec
import pytest
import tiny

from precast.runtime import Engine, OptionError, PlanError
from precast.runtime.executor import native
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import Manifest
from precast.runtime.system import hardware
from precast.runtime.system.hardware import Needs


@pytest.fixture
def plan(tiny_plan, tmp_path, monkeypatch):
    copy = shutil.copytree(tiny_plan(), tmp_path / "plan")
    monkeypatch.setattr(native, "load_library", lambda *_: pytest.fail("code was loaded"))
    return copy


def rewrite(plan, **changes):
    manifest = Manifest.decode((plan / "plan.json").read_bytes(), "")
    (plan / "plan.json").write_bytes(msgspec.structs.replace(manifest, **changes).encode())


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[next(i for i in range(len(content) // 2, len(content)) if chr(content[i]).isdigit())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("pattern", ["plan.json", "weights/*", "kernels/*", "tokenizer/tokenizer.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_a_damaged_file_is_named(plan, pattern, damage):
    damage(path := next(plan.glob(pattern)))
    with pytest.raises(PlanError, match=f"(damaged.*{path.name}|{path.name} is damaged).*again"):
        Engine(plan)


def test_weights_of_the_same_size_from_elsewhere_are_noticed(plan):
    path = next(plan.glob("weights/*"))
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(PlanError, match="not the file that it was built with"):
        Engine(plan)


def test_a_newer_format_asks_for_an_upgrade(plan):
    tiny.edit_json(plan / "plan.json", format=99, targets="changed beyond recognition")
    with pytest.raises(PlanError, match=r"format 99.*up to format 2.*Upgrade"):
        Engine(plan)


def test_another_tvm_is_named(plan):
    rewrite(plan, tvm_abi="0.99")
    with pytest.raises(PlanError, match=r"built for TVM 0\.99.*runs on 0\.27"):
        Engine(plan)


def test_a_plan_declares_its_task_its_arguments_and_its_state(plan):
    manifest = Plan(plan).manifest
    assert (manifest.format, manifest.task) == (2, "generate")
    assert [x.name for x in manifest.inputs] == ["tokens", "positions", "table_starts", "page_tables", "logits_indices"]
    assert manifest.outputs[0].shape == ("num_logits", 259) and [layer.head_dim for layer in manifest.state] == [12, 12]


def test_another_operating_system_is_named(plan):
    (built,) = Plan(plan).manifest.targets
    rewrite(plan, targets=[msgspec.structs.replace(built, needs=msgspec.structs.replace(built.needs, os="darwin"))])
    with pytest.raises(PlanError, match="needs darwin, and this machine runs linux"):
        Engine(plan)


def test_the_fastest_target_that_can_run_is_chosen_or_else_the_lack_is_named(plan, monkeypatch):
    (built,) = Plan(plan).manifest.targets
    machine = built.needs.architecture
    needs = {
        "cpu-other": Needs("riscv64", ()),
        "cpu-wide": Needs(machine, ("a", "b")),
        "cpu-narrow": Needs(machine, ("a",)),
    }
    rewrite(plan, targets=[msgspec.structs.replace(built, name=name, needs=own) for name, own in needs.items()])
    for features, chosen in (({"a", "b"}, "cpu-wide"), ({"a"}, "cpu-narrow")):
        monkeypatch.setattr(hardware, "cpu_features", features.copy)
        assert Plan(plan).choose_target().name == chosen
    with pytest.raises(PlanError, match=r"cpu-wide needs b, which this CPU lacks.*--target"):
        Engine(plan, target="cpu-wide")
    with pytest.raises(OptionError, match="built for cpu-other, cpu-wide, cpu-narrow, not cpu-fancy"):
        Engine(plan, target="cpu-fancy")
    monkeypatch.setattr(hardware, "cpu_features", set)
    with pytest.raises(
        PlanError, match=f"cpu-other needs an riscv64 CPU, and this one is {machine}; cpu-wide needs a, b"
    ):
        Engine(plan)
