from contextlib import closing

import numpy as np

from precast.runtime.bench.profile import made_up_step
from precast.runtime.executor.cpu.executor import CpuExecutor
from precast.runtime.executor.cpu.native_step import NativeStep
from precast.runtime.plan.folder import Plan


def test_it_gives_the_bits_of_the_virtual_machine_as_the_steps_size_changes(hybrid_plan):
    plan = Plan(hybrid_plan)
    with closing(CpuExecutor(plan, plan.choose_target(), cache_tokens=1024, threads=2)) as executor:
        assert isinstance(executor._step, NativeStep)
        for sequences, tokens in ((1, 20), (3, 1), (3, 1), (2, 7)):
            step = [x._replace(state_read=0) for x in made_up_step(plan.manifest, sequences, tokens, tokens)]
            rows = executor.run(step)
            native = np.array(rows)
            executor._logits[:] = np.nan
            executor.run_watched(step, lambda name, tensors: None)
            assert len(rows) == sequences and np.array_equal(native, rows)
