"""Sending a plan to a node that does not share the front's disk."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest
from stand_in_cluster import without_shared_disk

from precast.cli.main import main
from precast.runtime import Engine, PlanError, SamplingParams
from precast.runtime.cluster import shipping
from precast.runtime.cluster.shipping import Offer, Receiver, send_plan
from precast.runtime.plan.folder import Plan, open_verified

FORMAT_1 = Path(__file__).parents[2] / "fixtures/plan-format-1"


@pytest.fixture
def received(tmp_path, monkeypatch):
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(shipping, "PART_BYTES", 4000)
    return tmp_path / "cache/received"


def send(plan):
    """Return the plan as the node then has it, and the names of the files that were sent."""
    receiver, sent = Receiver(), set()

    async def node(method, *arguments):
        sent.update(arguments[1:2] if method == "write_part" else ())
        return getattr(receiver, method)(*arguments)

    asyncio.run(send_plan(plan, offer := Offer.of(plan), node))
    return open_verified(receiver.find(offer).path), sent


def replace(folder, plan):
    shutil.rmtree(folder, ignore_errors=True)
    return Plan(shutil.copytree(plan, folder))


def test_a_node_that_has_the_plan_where_the_front_does_is_sent_nothing(tiny_plan, received):
    found, sent = send(Plan(tiny_plan()))
    assert found.path == tiny_plan() and not sent and not received.exists()


def test_no_file_is_sent_twice_and_only_the_last_two_builds_are_kept(tiny_plan, received, tmp_path, monkeypatch):
    plans = [tiny_plan(quant) for quant in ("int4", "int8", "none")]
    without_shared_disk(monkeypatch)
    first = replace(tmp_path / "plan", plans[0])
    found, sent = send(first)
    assert sent == {*first.manifest.files} and found.manifest == first.manifest and found.name == first.name
    assert not send(first)[1]
    for number, path in enumerate(plans[1:]):
        os.utime(found.path, (number, number))
        found, sent = send(replace(tmp_path / "plan", path))
        assert sent and not any(name.startswith("tokenizer") for name in sent)
    assert sorted(Plan(path).manifest.options["quant"] for path in received.iterdir()) == ["int8", "none"]
    assert main(["cache", "--prune", "0"]) == 0 and not list(received.iterdir())


def test_a_damaged_copy_is_mended(tiny_plan, received, monkeypatch):
    plan = Plan(tiny_plan())
    without_shared_disk(monkeypatch)
    found, _ = send(plan)
    (layout,) = plan.manifest.layouts.values()
    with (found.path / layout.file).open("r+b") as file:
        file.write(b"damage")
    assert send(plan)[1] == {layout.file} and len(list(received.iterdir())) == 1


def test_a_node_whose_own_copy_is_damaged_uses_the_one_that_it_is_sent(tiny_plan, received, tmp_path):
    plan = replace(tmp_path / "plan", tiny_plan())
    with (replace(plan.path, tiny_plan()).path / "graph.onnx").open("r+b") as file:
        file.write(b"other")
    assert send(plan)[0].path.parent == received


def test_a_plan_that_is_overwritten_in_place_is_refused_and_leaves_nothing(tiny_plan, received, tmp_path, monkeypatch):
    plan = replace(tmp_path / "plan", tiny_plan())
    without_shared_disk(monkeypatch)
    with (plan.path / "graph.onnx").open("r+b") as file:
        file.write(b"other")
    with pytest.raises(PlanError, match="overwritten while it was being sent"):
        send(plan)
    assert not list(received.iterdir())


def test_a_cache_that_cannot_be_written_is_named(tiny_plan, received, monkeypatch):
    plan = Plan(tiny_plan())
    without_shared_disk(monkeypatch)
    received.parent.write_text("a file")
    with pytest.raises(PlanError, match=r"cannot keep a plan in .* PRECAST_CACHE_DIR"):
        send(plan)


def test_a_plan_of_format_1_arrives_whole(received, monkeypatch):
    without_shared_disk(monkeypatch)
    found, _ = send(Plan(FORMAT_1))
    replies = []
    for path in (FORMAT_1, found.path):
        with Engine(path, threads=1) as engine:
            replies.append(engine.generate("Hi", SamplingParams(max_tokens=5, seed=0, logprobs=0)))
    assert replies[0] == replies[1] and found.path.parent == received
