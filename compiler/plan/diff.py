"""Find what differs between two plans."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from precast.compiler.source.kinds import file_kind
from precast.runtime import Engine, SamplingParams
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.summary import summarize

SPEED_ROUNDS = 3
PREFILL_TOKENS = 512
DECODE_TOKENS = 64


@dataclass(frozen=True)
class Row:
    """One fact about both plans. None means that a plan does not have it."""

    section: str
    name: str
    old: Any
    new: Any


def diff_plans(old: Path, new: Path, *, speed: bool) -> list[Row]:
    """Return size and quality, the other facts and the tensors that differ, and with `speed` a timing of both."""
    plans = Plan(old), Plan(new)
    before, after = (dict(_facts(plan)) for plan in plans)
    order = list(dict.fromkeys(section for section, _ in (*before, *after)))
    keys = sorted({**before, **after}, key=lambda key: order.index(key[0]))
    rows = [Row(*key, before.get(key), after.get(key)) for key in keys]
    rows = [row for row in rows if row.old != row.new or (row.section in ("size", "quality") and row.old is not None)]
    return rows + _changed_tensors(*plans) + (_time(*plans) if speed else [])


def _facts(plan: Plan) -> Iterator[tuple[tuple[str, str], Any]]:
    summary = summarize(plan)
    quality = summary["quality"] or {}
    sections = {
        "inputs": {f"{name} ({file_kind(name)})": info.xxh3[:12] for name, info in plan.manifest.source.items()}
        | {"hub revision": plan.report.revision, "base revision": plan.report.base and plan.report.base.revision},
        "options": plan.manifest.options | {"targets": ", ".join(target.name for target in plan.manifest.targets)},
        "compiler": plan.manifest.toolchain,
        "size": {
            "weights, MiB": summary["weight_bytes"] / 2**20,
            "bits a weight": summary["bits_per_weight"],
            "KV cache, KiB a token": summary["kv_bytes_per_token"] / 2**10,
        },
        "formats": {f"parameters in {name}": count for name, count in summary["formats"].items()} | summary["tensors"],
        "quality": {
            name: quality.get(name)
            for name in ("kld", "kld_p99", "top_token_agreement", "perplexity", "cosine", "agreement", "text")
        },
    }
    return (((section, name), value) for section, facts in sections.items() for name, value in facts.items())


def _changed_tensors(old: Plan, new: Plan) -> list[Row]:
    """Return the hashes of the tensors whose values differ. One whose format differs is already listed for that."""
    theirs = new.manifest.layouts
    layout = next(
        (name for name, x in old.manifest.layouts.items() if name in theirs and x.version == theirs[name].version), None
    )
    if layout is None:
        return [Row("tensors", "not compared, since the plans lay them out differently", None, None)]
    before, after = (_tensors(plan, layout) for plan in (old, new))
    pairs = {name: (before.get(name, (None, None)), after.get(name, (None, None))) for name in before | after}
    return [
        Row("tensors", name, old_hash, new_hash)
        for name, ((old_format, old_hash), (new_format, new_hash)) in pairs.items()
        if old_hash != new_hash and (old_format == new_format or None in (old_format, new_format))
    ]


def _tensors(plan: Plan, layout: str) -> dict[str, tuple[str | None, str | None]]:
    """Return each tensor's format and the hash of its stored bytes, by its name in the graph."""
    info = plan.manifest.layouts[layout]
    stored = memoryview(plan.map(info.file))
    found: dict[str, tuple[str | None, str | None]] = {}
    for weight in info.weights:
        digest = xxhash.xxh3_64(repr(weight.shape).encode())
        for tensor in weight.tensors:
            digest.update(stored[tensor.offset :][: tensor.nbytes])
        if weight.initializers:
            found[weight.initializers[0].removesuffix(".codes")] = weight.format, digest.hexdigest()[:12]
    return found


def _time(old: Plan, new: Plan) -> list[Row]:
    """Time prefill and decode. The plans take turns, and each gets its best round."""
    context = min(plan.manifest.max_context for plan in (old, new))
    cases = {"prefill": (min(PREFILL_TOKENS, context - 1), 1), "decode": (1, min(DECODE_TOKENS, context - 1))}

    def rate(engine: Engine, prompt_tokens: int, new_tokens: int) -> float:
        start = time.perf_counter()
        engine.generate([[0] * prompt_tokens], SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True))
        return max(prompt_tokens, new_tokens) / (time.perf_counter() - start)

    with ExitStack() as stack:
        room = max(map(sum, cases.values()))
        engines = [stack.enter_context(Engine(x.path, kv_cache_tokens=room, prefix_cache=False)) for x in (old, new)]
        rounds = {
            name: [[rate(engine, *case) for engine in engines] for _ in range(SPEED_ROUNDS)]
            for name, case in cases.items()
        }
    return [Row("speed", f"{name}, tokens/s", *map(max, zip(*own, strict=True))) for name, own in rounds.items()]
