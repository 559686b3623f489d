"""What the tests of sampling, overlap, placement and the self-test do in a process that has a stand-in GPU."""

import ctypes
import logging
from contextlib import closing
from unittest import mock

import numpy as np
from gpu_runs import counter, error_from, run_on_host, traffic
from speculating import eager_engine

from precast.runtime import Engine, PlanError, SamplingParams
from precast.runtime.bench import profile
from precast.runtime.core.pages import PagePool
from precast.runtime.engine_core import EngineCore, EngineOptions
from precast.runtime.executor import native
from precast.runtime.executor.cpu.stage import CpuStage
from precast.runtime.executor.gpu.device import Device, Staging
from precast.runtime.executor.gpu.executor import GpuExecutor
from precast.runtime.executor.gpu.sampler import DeviceSampler, Results
from precast.runtime.executor.pipeline import Pipeline
from precast.runtime.executor.step import Segment
from precast.runtime.lora import packing
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import TensorType


def sample_rows(library, logits, samplings):
    """Run the sampling kernel alone."""
    import tvm_ffi

    native.load_runtime(cuda=True)
    with closing(Device("sm_90")) as device, tvm_ffi.use_raw_stream(device.handle, device.stream.value):
        sampler = DeviceSampler(device, native.load_library(library.read_bytes(), str(library)), *logits.shape)
        results = Results(device, *logits.shape)
        rows = device.tensor(device.hold(logits), TensorType(logits.shape, "float32"))
        step = [Segment(0, [0], (), 1, samplings=[row]) for row in samplings]
        tokens = device.empty(TensorType((len(step),), "int32"))
        choices = sampler.sample(step, rows, tokens, Staging(device, sampler.max_bytes), results)
        device.wait()
        assert all(choices)
        return results.rows(choices)


def three_ways(plan, batches):
    """Run each batch overlapped, in serial steps, and with the host sampling. Also count what the first way did."""
    found = []
    with closing(EngineCore(plan, EngineOptions(prefix_cache=False, kv_cache_tokens=1024))) as core:
        overlap = core.loop.overlap
        for prompts, each in batches:
            core.loop.overlap = overlap
            before, steps = traffic(), overlap.num_overlapped_steps
            overlapped = list(core.complete(list(map(core.prepare, prompts, each))))
            counts = {**(traffic() - before), "overlapped": overlap.num_overlapped_steps - steps}
            core.run_all([core.prepare([1], SamplingParams(max_tokens=0))])  # so that no step is left in flight
            core.loop.overlap = None
            serial = list(core.complete(list(map(core.prepare, prompts, each))))
            found.append((overlapped, serial, run_on_host(core, prompts, each), counts))
    return found


def speculated(plan, prompts, each):
    with Engine(plan, kv_cache_tokens=1024) as engine:
        plain = engine.generate(prompts, each)
    with closing(eager_engine(plan, draft=plan, kv_cache_tokens=1024)) as engine:
        return plain, engine.generate(prompts, each), engine._core.loop.scheduler.num_accepted_tokens


def tokens_without_the_wait(plan):
    real = Device.call
    with closing(EngineCore(plan, EngineOptions(kv_cache_tokens=64))) as core:
        step = [Segment(0, [1, 2], [0], 1, needs_logits=False)]
        waited = core.loop.executor.run(step)
        with mock.patch.object(
            Device, "call", lambda self, name, *x: name == "EventSynchronize" or real(self, name, *x)
        ):
            return waited, core.loop.executor.run(step)


def table_traffic(plan, lengths):
    """Return the bytes that go to the device for a step of decoding, after each length of context."""
    sent = []
    with closing(EngineCore(plan, EngineOptions(kv_cache_tokens=1024))) as core:
        executor = core.loop.executor
        executor._launch = lambda lengths: None
        pages = PagePool(64).allocate(64)
        for length in lengths:
            before = traffic()
            executor.run([Segment(length, [1], pages[: length // 16 + 1], 1, needs_logits=False)])
            sent.append((traffic() - before)["bytes_to_device"])
    return sent


def largest_steps(plan, prompts, params):
    with closing(EngineCore(plan, EngineOptions(kv_cache_tokens=20000, prefix_cache=False))) as core:
        steps, queue = [], core.loop.executor.queue
        core.loop.executor.queue = lambda step: steps.append([len(x.tokens) for x in step]) or queue(step)
        replies = list(core.complete([core.prepare(prompt, params) for prompt in prompts]))
        return max(map(sum, steps)), max(map(len, steps)), [reply.token_ids for reply in replies]


def brief_profile(plan, *arguments):
    with mock.patch.multiple(profile, ROUNDS=1, MAX_RUNS_A_ROUND=1):
        return profile.profile_plan(plan, *arguments)


def refusal_without(plan, kernel):
    (ctypes.c_char * 100).in_dll(ctypes.CDLL("libcudart.so.13"), "skipped_kernel").value = kernel.encode()
    return error_from(plan, {"kv_cache_tokens": 64})


def placements(plan, cases):
    """For each memory size and options, return where the layers went or the error, the warnings, and some logits."""
    found = []
    warnings = []
    logging.getLogger("precast").addFilter(lambda record: warnings.append(record.getMessage()))
    for memory, options in cases:
        ctypes.c_size_t.in_dll(ctypes.CDLL("libcudart.so.13"), "capacity").value = memory
        warnings.clear()
        try:
            with Engine(plan, **options) as engine:
                found.append((engine._core.target_names, list(warnings), engine.logits([1, 2, 3])))
        except Exception as error:
            found.append((str(error), [], np.empty(0)))
    return found


def in_stages(path, steps, placements):
    """Run the steps with each list of (device, layers). Returns each step's rows, and the graphs that were replayed."""
    plan = Plan(path)

    def load(device, layers):
        target = plan.choose_target(device)
        if device == "cpu":
            return CpuStage(plan, target, layers, cache_tokens=128, threads=1)
        return GpuExecutor(plan, target, layers, cache_tokens=128)

    found = []
    for placement in placements:
        before = counter("libcudart.so.13", "graph_launches")
        with closing(Pipeline([load(*part) for part in placement])) as pipeline:
            rows = [np.array(pipeline.run(step)) for step in steps]
        found.append((rows, counter("libcudart.so.13", "graph_launches") - before))
    return found


def adapted_batch(plan, lora, names, prompts, gpu_layers):
    """Each sequence with its logits, and which graphs were captured."""
    with closing(EngineCore(plan, EngineOptions(kv_cache_tokens=128, gpu_layers=gpu_layers, lora=lora))) as core:
        each = [SamplingParams(lora=name, max_tokens=3 if name else 5, seed=0, ignore_eos=True) for name in names]
        generations, rows = list(map(core.prepare, prompts, each)), [[] for _ in prompts]
        for generation, own in zip(generations, rows, strict=True):
            generation.watch_logits(lambda _, row, own=own: own.append(row.copy()))
        core.run_all(generations)
        executor = core.loop.executor.stages[0] if gpu_layers else core.loop.executor
        replies = [(x.request.tokens[:-1], np.stack(own)) for x, own in zip(generations, rows, strict=True)]
        return replies, sorted(executor.graphs)


def misread_adapters(plan, lora):
    """The error when the device has an adapter's lanes in another order than the kernel's."""
    as_lines = packing._as_lines
    with mock.patch.object(packing, "_as_lines", lambda *part: as_lines(*part)[:, ::-1]):
        try:
            Engine(plan, kv_cache_tokens=64, lora=lora).close()
        except PlanError as error:
            return str(error)
