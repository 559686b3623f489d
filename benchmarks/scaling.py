"""How the cost of a step grows with its work, and how evenly its tasks would share out over many threads."""

import argparse
import ctypes
import heapq
import time
from contextlib import closing
from unittest import mock

from precast.cli.display import print_table
from precast.runtime.bench.profile import made_up_step
from precast.runtime.executor.cpu.executor import CpuExecutor
from precast.runtime.executor.cpu.threads import ThreadPool
from precast.runtime.plan.folder import Plan
from precast.runtime.system import hardware

Shape = tuple[int, int, int]  # sequences, tokens of each, context
SERIES: dict[str, list[Shape]] = {
    "sequences": [(count, 1, 128) for count in (1, 2, 4, 8, 16, 32, 64, 160)],
    "decode context": [(1, 1, context) for context in (512, 1000, 2000, 4000, 8000)],
    "prefill context": [(1, 256, context) for context in (512, 1000, 2000, 4000, 8000)],
}
SPLITS: list[Shape] = [(1, 1, 512), (1, 1, 8000), (16, 1, 512), (1, 256, 512)]
Body = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
Launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)


def open_executor(plan: Plan, threads: int) -> CpuExecutor:
    executor = CpuExecutor(plan, plan.choose_target("cpu"), cache_tokens=160 * 128, threads=threads)
    for cache in executor.caches:
        cache.fill(0)
    return executor


def growth(plan: Plan, rounds: int) -> None:
    with closing(open_executor(plan, hardware.usable_cpus())) as executor:
        for name, shapes in SERIES.items():
            seconds: dict[Shape, list[float]] = {shape: [] for shape in shapes}
            for shape in shapes * rounds:
                step, start = made_up_step(plan.manifest, *shape), time.perf_counter()
                executor.run(step)
                seconds[shape].append(time.perf_counter() - start)
            sizes = [shape[0] if name == "sequences" else shape[2] for shape in shapes]
            print_table([[name, *sizes], ["ms", *(f"{1000 * min(x):.1f}" for x in seconds.values())]])


def task_times(executor: CpuExecutor, step: list) -> list[list[float]]:
    """Return the seconds of each task of each parallel loop, less the clock's own."""
    executor.pool.attach()
    slot = ctypes.c_void_p.in_dll(executor.library.symbols, "__TVMBackendParallelLaunch")
    launch, loops = Launch(slot.value), []

    def timed_launch(address: int, closure: int, unused: int) -> int:
        body, times = Body(address), {}

        def timed_body(task: int, group: int, closure: int) -> int:
            start = time.perf_counter()
            status = body(task, group, closure)
            times[task] = time.perf_counter() - start
            return status

        status = launch(Body(timed_body), closure, unused)
        loops.append([times[task] for task in sorted(times)])
        return status

    hook = Launch(timed_launch)
    slot.value = ctypes.cast(hook, ctypes.c_void_p).value
    with mock.patch.object(executor.pool, "attach"):
        executor.run(step)
    clock = min(min(times) for times in loops if times)
    return [[seconds - clock for seconds in times] for times in loops]


def finish_time(tasks: list[float], threads: int) -> float:
    free_at = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(free_at, free_at[0] + seconds)
    return max(free_at)


def evenness(plan: Plan, threads: int, rounds: int) -> None:
    """The kernels cut their work for `threads`, but one thread runs it all. Memory bandwidth is no part of this."""
    rows = [["sequences x tokens", "context", f"busy share of {threads} threads"]]
    with mock.patch.object(ThreadPool, "_work"), closing(open_executor(plan, threads)) as executor:
        for shape in SPLITS:
            runs = [task_times(executor, made_up_step(plan.manifest, *shape)) for _ in range(rounds)]
            loops = [list(map(min, zip(*own, strict=True))) for own in zip(*runs, strict=True)]
            busy = sum(map(sum, loops)) / threads / sum(finish_time(tasks, threads) for tasks in loops)
            rows.append([f"{shape[0]} x {shape[1]}", str(shape[2]), f"{busy:.0%}"])
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Plan)
    parser.add_argument("--threads", type=int, default=64, help="to share the tasks over (default: 64)")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    growth(args.plan, args.rounds)
    evenness(args.plan, args.threads, args.rounds)


if __name__ == "__main__":
    main()
