"""Decide where a model's layers run: how many on the GPU with the rest on the CPU, or which on each of some stages."""

import functools
import logging
from bisect import bisect_right
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from precast.runtime.errors import OptionError
from precast.runtime.plan.cache_costs import GPU_CACHE_SHARE, CacheCosts
from precast.runtime.plan.calls import STATE, CallList
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import TargetInfo
from precast.runtime.plan.memory_needs import MIN_GPU_SEQUENCES, gpu_step_bytes

MIN_CACHE_TOKENS = 2048  # a model fits only if there is room for this many beside it, or for as many as are asked for
SPLIT_CACHE_TOKENS = 8192  # that a split leaves room for, unless another number is asked for

log = logging.getLogger("precast")


class Part(NamedTuple):
    """Consecutive layers and the target that runs them. With no `layers`, it runs the whole step."""

    target: TargetInfo
    layers: range | None = None

    def __str__(self) -> str:
        if self.layers is None:
            return self.target.name
        return f"{self.target.name} ({len(self.layers)} layer{'s' * (len(self.layers) != 1)})"


def place_layers(
    plan: Plan, target: TargetInfo, gpu_layers: int | None, *, cache_tokens: int | None, draft: Plan | None = None
) -> list[Part]:
    """Return the parts of a step in order. Without `gpu_layers`, the GPU gets as many layers as fit beside a draft."""
    if not target.needs.gpu:
        if gpu_layers:
            raise OptionError(_why_no_gpu(plan, target), field="gpu_layers")
        return [Part(target)]
    if gpu_layers is None:
        gpu_layers = _layers_that_fit(plan, target, cache_tokens, draft)
    if gpu_layers is None or gpu_layers >= (plan.manifest.num_layers or len(plan.manifest.state)):
        return [Part(target)]
    if not (cpu := _cpu_target(plan)):
        raise OptionError(
            f"{plan.path} has no CPU target that runs here, for the layers that are not on the GPU. {_add_cpu(plan)}",
            field="gpu_layers",
        )
    if gpu_layers == 0:
        return [Part(cpu)]
    calls = CallList.of(plan, target)
    calls.require_cut(gpu_layers, field="gpu_layers")
    return [Part(_for_split(target, cpu), range(gpu_layers)), Part(cpu, range(gpu_layers, len(calls.layers)))]


def split_layers(plan: Plan, count: int) -> list[range]:
    """Return the layers of each of `count` stages, such that the one that multiplies by the most has the least."""
    target = plan.manifest.targets[0]  # all have the same layers
    calls = CallList.of(plan, target)
    ends = [0, *calls.cuts, len(calls.layers)]
    if count >= len(ends):
        raise OptionError(
            f"{plan.name} can be cut into at most {len(ends) - 1} stages. Lower --stages.", field="stages"
        )
    layout = plan.manifest.layouts[target.layout]
    shares = [weight.share * weight.streamed for weight in layout.weights for _ in weight.tensors]
    before = [0.0]  # the bytes that a token is multiplied by, up to each end
    blocks = [calls.span(range(start, stop)).weights(layout) for start, stop in pairwise(ends)]
    last_user = {number: block for block, weights in enumerate(blocks) for number in weights}
    for block, weights in enumerate(blocks):  # a tied embedding counts where it is the head
        own = sum(shares[number] * x.nbytes for number, x in weights.items() if last_user[number] == block)
        before.append(before[-1] + own)

    @functools.cache
    def best(first: int, stages: int) -> tuple[float, list[int]]:
        if stages == 1:
            return before[-1] - before[first], [ends[-1]]
        rests = {cut: best(cut, stages - 1) for cut in range(first + 1, len(ends) - stages + 1)}
        return min((max(before[cut] - before[first], x[0]), [ends[cut], *x[1]]) for cut, x in rests.items())

    return [range(start, stop) for start, stop in pairwise([0, *best(0, count)[1]])]


def _layers_that_fit(plan: Plan, target: TargetInfo, cache_tokens: int | None, draft: Plan | None) -> int | None:
    """Return how many layers the GPU's free memory holds, or None if the whole model is to be loaded there."""
    from precast.runtime.executor.calls import plan_memory
    from precast.runtime.executor.gpu.device import Device

    assert target.needs.gpu
    manifest = plan.manifest
    layout = manifest.layouts[target.layout]
    with closing(Device(target.needs.gpu)) as device:
        free = device.free_memory()
    if draft:
        free -= max(draft.manifest.files[x.file].size for x in draft.manifest.layouts.values())

    def cache_bytes(costs: CacheCosts, tokens: int) -> int:
        return round(costs.nbytes(-(-tokens // manifest.page_size), 1) / GPU_CACHE_SHARE)

    least = manifest.files[layout.file].size + sum(target.scratch) + gpu_step_bytes(manifest, MIN_GPU_SEQUENCES)
    tokens = min(cache_tokens or manifest.max_context, MIN_CACHE_TOKENS)
    whole = least + cache_bytes(CacheCosts.of(manifest, target), tokens)
    if whole <= free:
        return None
    shortage = f"{plan.name} needs {whole / 2**30:.2f} GiB of GPU memory, and {max(free, 0) / 2**30:.2f} GiB are free"
    cpu = _cpu_target(plan)
    if not (cpu and target.calls):
        if least < free:  # with a small cache, it still runs
            return None
        raise OptionError(f"{shortage}. Its other layers could run on the CPU. {_add_cpu(plan)}", field="gpu_layers")

    calls = CallList.of(plan, target)
    first = _for_split(target, cpu)
    capacities = {"num_tokens": first.limits.max_tokens, "num_logits": first.limits.max_logits}
    tokens = cache_tokens or min(manifest.max_context, SPLIT_CACHE_TOKENS)

    def part_bytes(count: int) -> int:
        span = calls.span(range(count))
        weights = sum(tensor.nbytes for tensor in span.weights(layout).values())
        working = plan_memory(span, capacities)[1] + gpu_step_bytes(manifest, first.limits.max_sequences, logits=False)
        return weights + working + cache_bytes(CacheCosts.of(manifest, first, only=span.fields(STATE)), tokens)

    cuts = calls.cuts
    count = [0, *cuts][bisect_right(cuts, free, key=part_bytes)]
    log.warning("%s. Running %d of its %d layers there, and the rest on the CPU.", shortage, count, len(calls.layers))
    return count


def _cpu_target(plan: Plan) -> TargetInfo | None:
    return next((x for x in plan.manifest.targets if not x.needs.gpu and x.needs.unmet() is None), None)


def _for_split(target: TargetInfo, cpu: TargetInfo) -> TargetInfo:
    """Return a GPU target that allocates only for steps which the CPU can take too."""
    return replace(target, limits=target.limits.within(cpu.limits))


def _add_cpu(plan: Plan) -> str:
    return f"Add one: `precast compile {plan.path} --target cpu`."


def _why_no_gpu(plan: Plan, chosen: TargetInfo) -> str:
    gpus = [x for x in plan.manifest.targets if x.needs.gpu]
    if not gpus:
        cause = f"{plan.path} has no GPU target. Add one with `precast compile {plan.path} --target NAME`"
    elif any(x.needs.unmet() is None for x in gpus):
        cause = f"the target is {chosen.name}. Leave out --target"
    else:
        cause = "; ".join(f"{x.name} {x.needs.unmet()}" for x in gpus) + ". Run it where there is one"
    return f"--gpu-layers needs a GPU, but {cause}, or leave out --gpu-layers."
