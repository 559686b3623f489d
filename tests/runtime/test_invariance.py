"""A request's raw logits are the same to the bit, whatever happens around it."""

from contextlib import closing
from itertools import pairwise
from pathlib import Path

import families
import numpy as np
import pytest
import tiny
from large import LARGE
from speculating import FlatCosts

from precast.compiler import compile_model
from precast.runtime import SamplingParams
from precast.runtime.engine_core import EngineCore, EngineOptions
from precast.runtime.plan.manifest import PAGE_SIZE as P
from precast.runtime.speculation.acceptance import DraftKind
from precast.runtime.speculation.ngram import NgramLookup

PROMPT, NEW_TOKENS = (tiny.TOKENS * 2)[:300], 40


class Recorder:
    """An engine that keeps each step's chunks, and each request's logits from its prompt's end on."""

    def __init__(self, plan, **options):
        self.core, self.steps = EngineCore(plan, EngineOptions(**options)), []
        step = self.core.loop.scheduler.make_step
        self.core.loop.scheduler.make_step = lambda chunks: self.steps.append(chunks) or step(chunks)
        self.scheduler, self.close = self.core.loop.scheduler, self.core.close

    def run(self, prompts, new_tokens=NEW_TOKENS):
        params = SamplingParams(max_tokens=new_tokens, seed=1, ignore_eos=True)
        self.generations = [self.core.prepare(prompt, params) for prompt in prompts]
        rows = [[] for _ in prompts]
        for generation, own in zip(self.generations, rows, strict=True):
            generation.watch_logits(
                lambda _, row, own=own: own.append(row.copy()), start=generation.request.next_logits_position
            )
        assert all(piece.finish_reason for piece in self.core.complete(self.generations))
        return [np.stack(own).tobytes() for own in rows]

    def starts(self, number):
        request = self.generations[number].request
        return [chunk.start for step in self.steps for chunk in step if chunk.request is request]


@pytest.fixture(params=["none", "int8", "int4", "gemma4_text", pytest.param("real", marks=pytest.mark.real_model)])
def plan(request, tiny_plan, tmp_path):
    if request.param in families.FAMILIES:
        model = families.write_checkpoint(tmp_path / "model", request.param)
        quant = "int4" if LARGE else "none"
        return compile_model(model, tmp_path / "plan", quant=quant, kv_dtype="k16v8", evaluate=False)
    return request.getfixturevalue("smol_plan")("int4") if request.param == "real" else tiny_plan(request.param)


def alone(plan, prompts, new_tokens=NEW_TOKENS):
    with closing(Recorder(plan, threads=1, prefix_cache=False)) as engine:
        return [engine.run([prompt], new_tokens)[0] for prompt in prompts]


def helper_nanoseconds(engine):
    (helper,) = engine.core.loop.executor.pool._workers
    return int(Path(f"/proc/self/task/{helper.native_id}/schedstat").read_text().split()[0])


def test_logits_are_identical_batched_chunked_cached_preempted_and_threaded(plan):
    (expected,) = alone(plan, [PROMPT])
    with closing(Recorder(plan, threads=2)) as engine:
        idle = helper_nanoseconds(engine)
        assert engine.run([PROMPT[5:42], PROMPT[9:11], PROMPT, PROMPT[7:107]])[2] == expected
        assert max(map(len, engine.steps)) == 4
        assert engine.starts(2)[:3] == [0, 217, 300]  # alone, it breaks at 256
        assert helper_nanoseconds(engine) > idle

        assert engine.run([PROMPT]) == [expected]
        assert engine.starts(0)[0] == engine.generations[0].num_cached_tokens == 288

    with closing(Recorder(plan, kv_cache_tokens=24 * P, prefix_cache=False)) as engine:
        assert engine.run([PROMPT[3:40], PROMPT])[1] == expected
        assert engine.scheduler.num_preemptions > 0 and engine.starts(1).count(0) > 1


def test_eight_requests_share_four_pages(tiny_plan):
    prompts = [tiny.TOKENS[i : i + 8] for i in range(8)]
    with closing(Recorder(tiny_plan(), kv_cache_tokens=4 * P)) as engine:
        assert engine.run(prompts, 3 * P - 8) == alone(tiny_plan(), prompts, 3 * P - 8)
        assert engine.scheduler.num_preemptions > 0 and engine.scheduler.cache.pool.num_used == 0


def test_a_shared_prefix_with_two_endings_survives_eviction_and_a_cancel(tiny_plan):
    prompts = [tiny.TOKENS[: 2 * P + 3] + ending for ending in ([1, 2, 3], [4, 5])]
    expected = alone(tiny_plan(), prompts, 5)
    with closing(Recorder(tiny_plan(), kv_cache_tokens=40 * P)) as engine:

        def cached_tokens():
            for prompt, own in zip(prompts, expected, strict=True):
                assert engine.run([prompt], 5) == [own]
                yield engine.generations[0].num_cached_tokens

        assert list(cached_tokens()) == [0, 2 * P]
        engine.run([[7] * (40 * P - 5)], 5)
        assert list(cached_tokens()) == [0, 2 * P]
        with closing(engine.core.stream(engine.core.prepare(prompts[0], SamplingParams(ignore_eos=True)))) as stream:
            assert next(stream).finish_reason is None
        assert list(cached_tokens()) == [2 * P, 2 * P]


def test_a_hybrid_s_logits_are_identical_batched_chunked_cached_and_preempted(hybrid_plan):
    (expected,) = alone(hybrid_plan, [PROMPT])
    with closing(Recorder(hybrid_plan, threads=2)) as engine:
        assert len(engine.scheduler.cache.pools) > 1
        assert engine.run([PROMPT[5:42], PROMPT[9:11], PROMPT, PROMPT[7:107]])[2] == expected
        assert max(map(len, engine.steps)) == 4 and engine.starts(2)[:3] == [0, 217, 300]
        assert engine.run([PROMPT]) == [expected] and engine.starts(0)[0] >= 272

    for prefix_cache in (False, True):
        with closing(Recorder(hybrid_plan, kv_cache_tokens=24 * P, prefix_cache=prefix_cache)) as engine:
            assert engine.run([PROMPT[3:40], PROMPT])[1] == expected
            _, resumed = next(pair for pair in pairwise(engine.starts(1)) if pair[1] <= pair[0])
            assert engine.scheduler.num_preemptions > 0 and bool(resumed) == prefix_cache


def test_a_hybrid_drafts_for_itself_without_a_miss(hybrid_plan):
    (expected,) = alone(hybrid_plan, [PROMPT])
    with closing(Recorder(hybrid_plan, draft=hybrid_plan)) as engine:
        engine.core.loop.speculator._costs = FlatCosts()
        assert engine.run([PROMPT]) == [expected]
        assert 20 < engine.scheduler.num_accepted_tokens == engine.scheduler.num_draft_tokens


def test_a_hybrid_s_logits_are_identical_when_draft_tokens_are_accepted_and_rejected(hybrid_plan, tiny_plan):
    with closing(Recorder(hybrid_plan, prefix_cache=False)) as engine:
        expected = engine.run([PROMPT, PROMPT[3:40]])
        replies = [generation.request.tokens for generation in engine.generations]

    def propose(lookup):
        """Draft the reply itself, but for every seventh token."""
        reply = next(own for own in replies if own[: len(lookup._tokens)] == lookup._tokens)
        for position in range(len(lookup._tokens), len(reply)):
            yield reply[position] ^ (position % 7 == 0), DraftKind("ngram", 0.9)

    for options in ({}, {"draft": tiny_plan()}):
        with (
            closing(Recorder(hybrid_plan, speculate="ngram", **options)) as engine,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(NgramLookup, "propose", propose)
            engine.core.loop.speculator._costs = FlatCosts()
            assert engine.run([PROMPT, PROMPT[3:40]]) == expected
            assert 20 < engine.scheduler.num_accepted_tokens < engine.scheduler.num_draft_tokens
            assert engine.scheduler.cache.usage == 0


@pytest.mark.parametrize("kept", [None, -3, 296], ids=["whole reply", "trimmed reply", "thought dropped"])
def test_a_hybrid_s_second_turn_computes_at_most_64_tokens_again(hybrid_plan, kept):
    with closing(Recorder(hybrid_plan)) as engine:
        engine.run([PROMPT], 150)
        history = engine.generations[0].request.tokens[:kept]
        prompt = history + tiny.TOKENS[50:90]
        assert engine.run([prompt], 5) == alone(hybrid_plan, [prompt], 5)
        assert len(history) - engine.starts(0)[0] <= 64
