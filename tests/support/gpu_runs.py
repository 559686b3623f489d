"""What the tests do in a process that has a stand-in GPU."""

import collections
import ctypes
import math
import struct
from contextlib import closing
from unittest import mock

import numpy as np
import tvm_ffi
from code_objects import AMDGPU, amd_metadata, embedded_image

from precast.runtime import Engine, PrecastError, SamplingParams
from precast.runtime.engine_core import EngineCore, EngineOptions
from precast.runtime.executor import native
from precast.runtime.executor.gpu.device import Device
from precast.runtime.executor.self_test import SelfTest
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.system.hardware import Needs


def counter(library, name, kind=ctypes.c_int):
    return kind.in_dll(ctypes.CDLL(library), name).value


def mixed_batch(plan, prompts, lengths, gpu_layers=None):
    """Sample from each prompt on scattered pages. Returns each whole sequence, its logits, and each step's shape."""
    ctypes.c_size_t.in_dll(ctypes.CDLL("libcudart.so.13"), "capacity").value = 256 << 20  # for heads of 512 features
    with closing(EngineCore(plan, EngineOptions(kv_cache_tokens=640, gpu_layers=gpu_layers))) as core:
        core.loop.scheduler.limits = StepLimits(256, 256, 256)  # so that the last prompt takes two steps
        for seed, pool in enumerate(core.loop.scheduler.cache.pools):
            np.random.default_rng(seed).shuffle(pool._blank)
        steps, step = [], core.loop.scheduler.make_step
        core.loop.scheduler.make_step = lambda chunks: (
            steps.append([chunk.stop - chunk.start for chunk in chunks]) or step(chunks)
        )
        each = [SamplingParams(max_tokens=length, seed=0, ignore_eos=True) for length in lengths]
        generations, rows = list(map(core.prepare, prompts, each)), [[] for _ in prompts]
        for generation, own in zip(generations, rows, strict=True):
            generation.watch_logits(lambda _, row, own=own: own.append(row.copy()))
        for outcome in core.complete(generations):
            assert not isinstance(outcome, PrecastError), outcome
        sequences = [generation.request.tokens[:-1] for generation in generations]
        return (
            core.target_names,
            sequences,
            list(map(np.stack, rows)),
            steps,
            counter("libcudart.so.13", "graph_launches"),
        )


def traffic():
    sizes = {name: counter("libcudart.so.13", name, ctypes.c_size_t) for name in ("bytes_to_host", "bytes_to_device")}
    return collections.Counter(sizes, pageable_copies=counter("libcudart.so.13", "pageable_copies"))


def run_on_host(core, prompts, each):
    """Watching a request's logits brings them to the host, which then samples."""
    generations = list(map(core.prepare, prompts, each))
    for generation in generations:
        generation.watch_logits(lambda *_: None, start=generation.num_prompt_tokens - 1)
    return list(core.complete(generations))


def greedy(plan, prompts):
    with Engine(plan, prefix_cache=False) as engine:
        params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
        before = traffic()
        chosen = engine.generate(prompts, params)
        copied = (traffic() - before)["bytes_to_host"]
        on_host = run_on_host(engine._core, prompts, [params] * len(prompts))
        return (
            [done.token_ids for done in chosen],
            [done.token_ids for done in on_host],
            copied,
            engine._core.cache_tokens,
        )


def error_from(plan, options, prompt=(1,)):
    try:
        with Engine(plan, **options) as engine:
            engine.generate([list(prompt)], SamplingParams(max_tokens=1, temperature=0))
    except PrecastError as error:
        return str(error)
    return None


def unmet(architecture, gpus):
    return [Needs(architecture, (), gpu).unmet() for gpu in gpus]


def launch_problem(hip, kernel, shape, arguments):
    explicit = [argument for argument in kernel[".args"] if not argument[".value_kind"].startswith("hidden")]
    if len(arguments) != explicit[-1][".offset"] + explicit[-1][".size"]:
        return "the arguments have the wrong size"
    for argument in explicit:
        (value,) = struct.unpack_from({4: "i", 8: "q"}[argument[".size"]], arguments, argument[".offset"])
        if bool(hip.is_device_memory(ctypes.c_void_p(value))) != (argument[".value_kind"] == "global_buffer"):
            return f"the argument at {argument['.offset']} is of the wrong kind"
    return (
        None if min(shape) > 0 and math.prod(shape[3:]) <= kernel[".max_flat_workgroup_size"] else "the shape is wrong"
    )


def checked_rocm_run(plan, target, prompts, adapter):
    """Returns the kernels launched, those in the code object, what was wrong, and how many graphs were replayed."""
    hip, image = ctypes.CDLL("libamdhip64.so.7"), embedded_image(plan / f"kernels/{target}.so", AMDGPU)
    kernels, launched, problems = {}, set(), []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    def check_image(address):
        kernels.update(
            {
                kernel[".name"]: kernel
                for kernel in amd_metadata(ctypes.string_at(address, len(image)))["amdhsa.kernels"]
            }
        )
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.c_size_t)
    def check_launch(name, shape, arguments, size):
        kernel, arguments = kernels[name.decode()], ctypes.string_at(arguments, size)
        assert launch_problem(hip, kernel, shape[:6], arguments + bytes(8)) and launch_problem(
            hip, kernel, shape[:6], bytes(size)
        )
        if problem := launch_problem(hip, kernel, shape[:6], arguments):
            problems.append((name, problem))
        launched.add(name.decode())
        return 0

    for name, check in (("check_image", check_image), ("check_launch", check_launch)):
        ctypes.c_void_p.in_dll(hip, name).value = ctypes.cast(check, ctypes.c_void_p).value
    assert "fails its self-test" in error_from(plan, {"target": target})  # since nothing here runs AMD's code
    launched.clear()
    with mock.patch.object(SelfTest, "__bool__", lambda _: False), mock.patch.object(SelfTest, "run"):
        engine = Engine(plan, target=target, lora={"tuned": adapter})
    with engine:
        engine.generate(prompts[0], SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, lora="tuned"))
        for batch in prompts:
            engine.generate(batch, SamplingParams(max_tokens=3, temperature=0, ignore_eos=True))
    return launched, set(kernels), problems, counter("libamdhip64.so.7", "graph_launches")


def count_blocks(library, name, argument_types):
    """Call a kernel's host code with each list of types, and return the blocks of its last launch. Nothing runs."""
    native.load_runtime(cuda=True)
    function = native.load_library(library.read_bytes(), name).module.get_function
    (ctypes.c_char * 100).in_dll(ctypes.CDLL("libcudart.so.13"), "skipped_kernel").value = name.encode()
    device = Device("sm_90")
    anywhere = device.allocate(256)
    blocks = []
    with tvm_ffi.use_raw_stream(device.handle, device.stream.value):
        for suffix, types in argument_types:
            function(name + suffix, True)(*(device.tensor(anywhere, kind) for kind in types))
            blocks.append(counter("libcudart.so.13", "last_blocks"))
    device.wait()
    return blocks
