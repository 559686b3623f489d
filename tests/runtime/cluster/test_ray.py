"""The real commands on real Ray, in namespaces with no route out. The checks are in `ray_scenarios.py`."""

import subprocess
import sys
from pathlib import Path

import emulated
import pytest
import ray_nodes
from large import large_only

from precast.runtime.system import hardware

SCENARIOS = Path(ray_nodes.__file__).with_name("ray_scenarios.py")


@pytest.fixture
def scenario(tmp_path):
    if reason := ray_nodes.why_not_isolated():
        pytest.skip(reason)

    def run(name, *plans, env=None):
        command = ray_nodes.isolated(sys.executable, SCENARIOS, name, *plans, tmp_path)
        ended = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900, env=env
        )
        assert ended.returncode == 0, ended.stdout

    return run


def test_a_cluster_that_is_started_here_serves_and_keeps_to_itself(scenario, tiny_plan):
    if hardware.usable_cpus() < 2:
        pytest.skip("two replicas need two cores")
    scenario("on_one_machine", tiny_plan())


@pytest.mark.parametrize("hybrid_plan", ["qwen3_5_text", pytest.param("gemma3_text", marks=large_only)], indirect=True)
def test_two_nodes_give_one_process_s_bits_and_lose_none_of_500_streams(scenario, tiny_plan, hybrid_plan):
    scenario("on_two_nodes", tiny_plan("int4"), tiny_plan("int8"), hybrid_plan)


@large_only
def test_a_batch_has_the_same_records_and_a_missing_cluster_is_an_error(scenario, tiny_plan):
    scenario("with_a_batch", tiny_plan())


@large_only
def test_a_range_grows_with_its_queue_and_a_killed_front_leaves_no_replica(scenario, tiny_plan):
    scenario("with_a_range", tiny_plan())


@large_only
def test_each_stage_gets_an_emulated_gpu_of_its_own(scenario, emulated_int4, drivers):
    scenario("with_two_gpus", emulated_int4, env=emulated.environment(drivers, "sm_90"))


@large_only
def test_a_package_s_config_serves_the_same_routes(scenario, tiny_plan):
    scenario("from_a_package", tiny_plan())
