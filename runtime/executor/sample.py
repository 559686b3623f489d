"""Call a CPU plan's `draw` entry (`targets/cpu/sample.py`), which samples faster than NumPy can."""

from precast.runtime.executor import native
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import TargetInfo, TensorType
from precast.runtime.sampling.sampler import Draw, Logits

LEAST_VOCABULARY, PADDING = 32, 256  # the kernel's widest vector, and its block


def load_draw(plan: Plan, target: TargetInfo) -> Draw | None:
    """Return the target's sampling kernel, if it has one, for the engine's thread alone to call."""
    vocabulary = plan.manifest.vocab_size
    if "draw" not in target.entries or vocabulary < LEAST_VOCABULARY:
        return None
    kernel = native.load_target(plan, target).module.get_function("draw", True)
    scratch = [native.share(native.reserve(TensorType((vocabulary + PADDING,), "float32"))) for _ in range(2)]

    def draw(logits: Logits, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float) -> int:
        token: int = kernel(native.share(logits), *scratch, temperature, top_k, top_p, min_p, uniform)
        return token

    return draw
