"""Call a CPU plan's sampling kernel (`targets/cpu/sample.py`), which is faster than NumPy."""

from precast.runtime.executor import native
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import TargetInfo
from precast.runtime.sampling.categorical import SampleToken
from precast.runtime.sampling.logits import Logits
from precast.runtime.system.memory import reserve

ENTRY = "draw"  # the name that plans give the kernel
MIN_VOCAB_SIZE = 32  # the kernel's widest vector
SCRATCH_PADDING = 256  # the kernel's block


def load_sample_kernel(plan: Plan, target: TargetInfo) -> SampleToken | None:
    """Return the target's sampling kernel, if it has one, for the engine's thread alone to call."""
    vocab_size = plan.manifest.vocab_size
    if ENTRY not in target.entries or vocab_size < MIN_VOCAB_SIZE:
        return None
    kernel = native.load_target(plan, target).module.get_function(ENTRY, True)
    scratch = [native.share(reserve((vocab_size + SCRATCH_PADDING,), "float32")) for _ in range(2)]

    def sample(logits: Logits, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float) -> int:
        token: int = kernel(native.share(logits), *scratch, temperature, top_k, top_p, min_p, uniform)
        return token

    return sample
