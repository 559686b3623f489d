"""A server's models on a fleet, as their plans are replaced."""

import asyncio
import shutil
from contextlib import closing

from stand_in_cluster import Cluster

from precast.runtime import SamplingParams
from precast.runtime.cluster.client import ClusterHost
from precast.runtime.engine_client import EngineOptions
from precast.runtime.plan.folder import Plan
from precast.runtime.server import models
from precast.runtime.server.budget import Demand

OPTIONS = EngineOptions(kv_cache_tokens=64)


def test_a_new_plan_is_taken_up_unasked_unless_the_replicas_have_no_room_for_it(
    tiny_plan, tmp_path, monkeypatch, caplog
):

    monkeypatch.setattr(models, "WATCH_SECONDS", 0.01)
    plans = {quant: tiny_plan(quant) for quant in ("int8", "none", "int4")}
    needs = {x: (own := Demand.of(Plan(plan), OPTIONS)).fixed + own.most_cache for x, plan in plans.items()}
    served = shutil.copytree(plans["int8"], tmp_path / "plan")
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path / "cache"))

    async def answers_after(quant):
        model = server.find(None)
        shutil.rmtree(served)
        shutil.copytree(plans[quant], served)
        async with asyncio.timeout(60):
            while model.current.plan.manifest.options["quant"] != quant:
                await asyncio.sleep(0.01)
        version = await server.acquire(model, "generate")
        version.core.run_all([version.core.prepare("a", SamplingParams(max_tokens=1))])
        server.release(version)
        server.check_health()
        return version.plan.manifest.options["quant"]

    async def run():
        await server.start()
        return [await answers_after("none"), await answers_after("int4")]

    with Cluster(0) as cluster:
        cluster.add(memory_mib=(needs["int8"] + needs["none"]) / 2**21)
        with closing(models.Models([models.NamedPlan(served)], OPTIONS, ClusterHost(cluster.fleet))) as server:
            assert asyncio.run(run()) == ["int8", "int4"]
    assert "keeps its earlier plan" in caplog.text and "Raise --memory-mib" in caplog.text
