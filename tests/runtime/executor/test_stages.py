"""A step over a range of layers, against the whole step."""

import pickle
import shutil
from contextlib import closing

import families
import numpy as np
import pytest
import tiny

from precast.compiler import compile_model
from precast.runtime import Engine, OptionError, PlanError, SamplingParams
from precast.runtime.executor.cpu.stage import CpuStage
from precast.runtime.executor.pipeline import Pipeline
from precast.runtime.plan.calls import STATE, CallList
from precast.runtime.plan.folder import Plan

PROMPTS = [tiny.TOKENS[:3], (tiny.TOKENS * 2)[5:290], tiny.TOKENS[9:10]]


class Remote:
    """A stage that is given copies of everything, as one in another process would be."""

    def __init__(self, stage):
        self.stage, self.cache_size, self.limits, self.close = stage, stage.cache_size, stage.limits, stage.close

    def forward(self, *arguments):
        return pickle.loads(pickle.dumps(self.stage.forward(*pickle.loads(pickle.dumps(arguments)))))

    def run(self, *arguments):
        return self.stage.run(*pickle.loads(pickle.dumps(arguments)))


def open_calls(path):
    plan = Plan(path)
    return plan, plan.choose_target(), CallList.of(plan, plan.choose_target())


def all_logits(path, cuts=None):
    with Engine(path, kv_cache_tokens=1024, threads=1) as engine:
        core = engine._core
        if cuts is not None:
            ranges = map(range, [0, *cuts], [*cuts, core.plan.manifest.num_layers])
            stages = [Remote(CpuStage(core.plan, core.target, x, cache_tokens=1024, threads=1)) for x in ranges]
            with closing(core.loop.executor) as whole:
                core.loop.executor = Pipeline(stages)
                assert core.loop.executor.cache_size == whole.cache_size
        generations = [core.prepare(x, SamplingParams(max_tokens=4, seed=0, ignore_eos=True)) for x in PROMPTS]
        rows = []
        for generation in generations:
            generation.watch_logits(lambda _, row: rows.append(row.copy()), start=generation.num_prompt_tokens - 1)
        core.run_all(generations)
        return np.stack(rows)


def assert_same_bits_when_cut_everywhere(path):
    plan, _, calls = open_calls(path)
    assert len(calls.layers) == plan.manifest.num_layers
    assert calls.cuts or len(calls.layers) == 1
    np.testing.assert_array_equal(all_logits(path, calls.cuts), all_logits(path))


def test_stages_give_the_bits_of_the_whole_step(tiny_plan):
    assert_same_bits_when_cut_everywhere(tiny_plan())


def test_so_do_those_of_a_model_with_windows_or_recurrent_layers(hybrid_plan):
    assert_same_bits_when_cut_everywhere(hybrid_plan)


def test_layers_that_share_a_cache_are_not_separated(tmp_path):
    model = families.write_checkpoint(tmp_path / "model", "gemma4_text")
    path = compile_model(model, tmp_path / "plan", quant="none", evaluate=False)
    plan, target, calls = open_calls(path)
    assert calls.cuts == [1]  # the last two layers read the caches of the second and the third
    assert_same_bits_when_cut_everywhere(path)
    with pytest.raises(OptionError, match=r"after 3 layers: .*shares a KV cache.*Choose 1 or 5"):
        CpuStage(plan, target, range(3), cache_tokens=64, threads=1)


def test_a_stage_holds_only_its_own_weights_and_cache_and_passes_on_the_residual(tiny_plan):
    plan, target, calls = open_calls(tiny_plan())
    layout = plan.manifest.layouts[target.layout]
    first, last = calls.span(range(1)), calls.span(range(1, 2))
    assert (first.fields(STATE), last.fields(STATE)) == ([0], [1])
    assert sorted([*first.weights(layout), *last.weights(layout)]) == list(range(len(layout.tensors)))
    assert first.outputs == last.inputs and first.inputs == last.outputs == ()
    assert sorted(first.values[name].shape[1] for name in first.outputs) == [6, 6, 72]  # RoPE's angles, too
    with closing(CpuStage(plan, target, range(1, 2), cache_tokens=64, threads=1)) as stage:
        assert not any(stage._stored[x.offset :][: x.nbytes].any() for x in first.weights(layout).values())


def test_a_stage_notices_damage_outside_its_own_weights(tiny_plan, tmp_path):
    path = shutil.copytree(tiny_plan(), tmp_path / "plan")
    with next(path.glob("weights/*")).open("r+b") as file:
        file.write(b"damage")
    plan, target, _ = open_calls(path)
    with pytest.raises(PlanError, match="not the file that it was built with"):
        CpuStage(plan, target, range(1, 2), cache_tokens=64, threads=1)


def test_gpu_layers_need_a_gpu_target(tiny_plan):
    with pytest.raises(OptionError, match="has no GPU target"):
        Engine(tiny_plan(), gpu_layers=1)
    with pytest.raises(OptionError, match="gpu_layers must be a whole number of 0 or more"):
        Engine(tiny_plan(), gpu_layers=-1)
    Engine(tiny_plan(), gpu_layers=0).close()
