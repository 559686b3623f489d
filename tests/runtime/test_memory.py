"""The size of the pools, and the memory that `inspect` promises against what a run holds."""

import json
import mmap
import random
from pathlib import Path

import families
import msgspec
import numpy as np
import pytest
from harness import precast

from precast.compiler import compile_model
from precast.runtime import Engine, OptionError, SamplingParams
from precast.runtime.plan.cache_costs import CacheCosts
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import Manifest
from precast.runtime.plan.migrate import migrate
from precast.runtime.plan.summary import summarize


def resident_bytes(arrays):
    """The memory pages that have been written, as Linux reports them. One that was only read is shared zeros."""
    total = 0
    with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        for array in arrays:
            pagemap.seek(8 * (array.ctypes.data // mmap.PAGESIZE))
            entries = np.frombuffer(pagemap.read(8 * -(-array.nbytes // mmap.PAGESIZE)), np.uint64)
            total += int(np.count_nonzero(entries & np.uint64(1 << 56))) * mmap.PAGESIZE  # mapped exclusively
    return total


def held_after(plan, context, sequences, **options):
    with Engine(plan, **options) as engine:
        caches = engine._core.loop.executor.caches
        for cache in caches:
            cache.base.madvise(mmap.MADV_NOHUGEPAGE)
        prompts = [random.Random(seed).choices(range(256), k=context - 32) for seed in range(sequences)]
        engine.generate(prompts, SamplingParams(max_tokens=32, ignore_eos=True))
        return resident_bytes(caches)


def test_gemma_3_s_windows_cut_the_cache_to_under_a_quarter_at_16384_tokens(tmp_path):
    one_layer = {name: x for name, x in families.tensors("gemma3_text").items() if ".layers.1." not in name}
    weights = {name.replace(".layers.0.", f".layers.{i}."): x for name, x in one_layer.items() for i in range(6)}
    model = families.write_checkpoint(tmp_path / "six", "gemma3_text", weights)
    changes = {
        "num_hidden_layers": 6,
        "sliding_window_pattern": 6,
        "sliding_window": 1024,
        "max_position_embeddings": 16384,
    }
    (model / "config.json").write_text(json.dumps(families.config("gemma3_text") | changes))
    plan = compile_model(model, tmp_path / "plan", quant="none", kv_dtype="k16v8", evaluate=False)
    summary = summarize(plan, 16384)
    held = held_after(plan, 16384, 1)
    assert held <= 16384 * summary["kv_bytes_per_token"] / 4
    assert held == pytest.approx(summary["memory"]["kv_cache"], rel=0.05)


def test_inspect_counts_what_the_caches_hold(hybrid_plan):
    memory = json.loads(precast("inspect", hybrid_plan, "--context", 1000, "--sequences", 3, "--json").stdout)["memory"]
    state = memory["kv_cache"] + memory["recurrent_state"]
    assert memory["total"] == memory["weights"] + state + memory["working"]
    rounding = 2 * mmap.PAGESIZE * len(Plan(hybrid_plan).manifest.state)  # Linux hands out whole pages
    assert 0.75 * state < held_after(hybrid_plan, 1000, 3, prefix_cache=False) < 1.05 * state + rounding
    if memory["snapshots"]:
        assert state + rounding < held_after(hybrid_plan, 1000, 3) < state + memory["snapshots"]


@pytest.mark.parametrize(
    ("options", "message"), [({"context": 1025}, "from 1 to 1024"), ({"sequences": 0}, "sequences must")]
)
def test_memory_is_counted_only_for_a_load_that_the_plan_can_run(tiny_plan, options, message):
    with pytest.raises(OptionError, match=message):
        summarize(tiny_plan(), **options)


def test_pools_fit_the_memory_and_always_let_one_sequence_run():
    refused = 0
    for rng in map(random.Random, range(300)):
        windows = {window: rng.randint(1, 9000) for window in rng.sample([0, 127, 1023], rng.randint(0, 2))}
        costs = CacheCosts(rng.choice([0, 5000]), windows, rng.choice([0, 10**5]), 16, 256, 256)
        memory = rng.randint(2 * 10**6, 10 ** rng.randint(7, 9))
        tokens = rng.choice([None, rng.randint(1, 50_000)])
        try:
            size = costs.fit(tokens, memory=memory, draft=None, default_tokens=32768, default_share=0.5)
        except OptionError:
            assert costs.nbytes(-(-tokens // 16), 1) > memory
            refused += 1
            continue
        assert costs.kv_bytes(size) + (size.slots + 1) * costs.slot_bytes <= (memory if tokens else memory / 2)
        assert size.pages == -(-tokens // 16) if tokens else size.pages >= 1
        assert size.slots >= 2 or not costs.slot_bytes
        assert all(16 * pages >= min(16 * size.pages, window + 256 + 32) for window, pages in size.window_pages.items())
    assert 10 < refused < 100


def test_the_windows_of_a_plan_of_format_1_share_its_one_pool():
    fields = json.loads((Path(__file__).parents[1] / "fixtures/plan-format-1/plan.json").read_text())
    fields["caches"][0]["window"] = 23
    manifest = msgspec.convert(migrate(fields), Manifest)
    size = CacheCosts.of(manifest, manifest.targets[0]).size(100, 1)
    assert manifest.caches[0].window == 23 and not size.window_pages and size.num_pages(23) == 100
