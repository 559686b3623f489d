"""How much memory a plan needs to run some sequences of a given length."""

from numbers import Integral

from msgspec import Struct

from precast.runtime.params import MAX_LOGPROBS, check_number
from precast.runtime.plan.cache_costs import CacheCosts
from precast.runtime.plan.cache_size import SNAPSHOTS_PER_SEQUENCE, max_snapshots
from precast.runtime.plan.folder import TOKENIZER
from precast.runtime.plan.manifest import Manifest, TargetInfo
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.sampling.row_sampling import Setting

# These three were fitted to the resident memory of `precast run` on x86-64.
PROCESS_BYTES = 64 << 20  # Python and its libraries
TOKENIZER_GROWTH = 18  # the bytes of a loaded tokenizer for each byte of its file
LIVE_ACTIVATIONS = 4  # tensors as wide as the widest matrix, at once

MIN_GPU_SEQUENCES = 32  # that a GPU's steps are sized for, however short its memory
GPU_STEP_SHARE = 1 / 8  # of the memory that the weights leave, for what grows with a step's sequences
LISTED_TOKENS = 2048  # of a row's bias and penalties, on average over a full step, that a GPU has room for


class MemoryNeeds(Struct, frozen=True):
    """Bytes on one target's device. `total` is the sum of the four before it."""

    target: str
    context: int
    sequences: int
    weights: int
    kv_cache: int
    recurrent_state: int
    working: int  # logits and activations; on a CPU also the process itself, and so an estimate
    total: int
    snapshots: int  # the most that the prefix cache adds for recurrent state, where there is room


def memory_needs(manifest: Manifest, target: TargetInfo, context: int | None = None, sequences: int = 1) -> MemoryNeeds:
    """Return what `sequences` running together need once each has `context` tokens, by default the plan's most."""
    context = manifest.max_context if context is None else context
    check_number("context", context, Integral, 1, manifest.max_context)
    check_number("sequences", sequences, Integral, 1, target.limits.max_sequences)
    costs = CacheCosts.of(manifest, target)
    weights = manifest.files[manifest.layouts[target.layout].file].size
    kv_cache = costs.kv_bytes(costs.size(sequences * -(-context // manifest.page_size), sequences))
    # A GPU allocates whole pools, with a slot of zeros and a spare one. A CPU holds only what is written.
    slots = costs.size(1, sequences).slots + 2 if target.needs.gpu else sequences
    recurrent_state = slots * costs.slot_bytes
    in_use = sequences * (1 + SNAPSHOTS_PER_SEQUENCE)  # the snapshots that one step may read and write
    working = _working_bytes(manifest, target, sequences)
    return MemoryNeeds(
        target=target.name,
        context=context,
        sequences=sequences,
        weights=weights,
        kv_cache=kv_cache,
        recurrent_state=recurrent_state,
        working=working,
        total=weights + kv_cache + recurrent_state + working,
        snapshots=(max_snapshots(sequences) + in_use) * costs.slot_bytes,
    )


def gpu_limits(manifest: Manifest, limits: StepLimits, memory: int) -> StepLimits:
    """Return a GPU target's limits, with fewer sequences if their logits would crowd the cache out of `memory`."""
    rows = limits.max_logits
    while rows > MIN_GPU_SEQUENCES and gpu_step_bytes(manifest, rows) > GPU_STEP_SHARE * memory:
        rows //= 2
    return limits.within(StepLimits(limits.max_tokens, min(rows, limits.max_tokens), rows))


def gpu_step_bytes(manifest: Manifest, sequences: int, *, logits: bool = True) -> int:
    """Return the bytes of a GPU's page tables for this many sequences, and of their logits and their sampling."""
    pools = 1 + len(manifest.windows) if manifest.state else 0
    words = sequences * pools * (1 + -(-manifest.max_context // manifest.page_size))
    if logits:
        words += sequences * manifest.output_size
    if logits and manifest.task == "generate":
        words += sampling_words(sequences, manifest.vocab_size) + sequences * (4 + 2 * MAX_LOGPROBS)
    return 4 * words


def sampling_words(rows: int, vocab_size: int) -> int:
    """Return the 32-bit words that hold the settings, the masks and the lists of tokens of a step on a GPU."""
    return rows * (len(Setting) + -(-vocab_size // 32) + 2 * min(vocab_size, LISTED_TOKENS))


def _working_bytes(manifest: Manifest, target: TargetInfo, sequences: int) -> int:
    if target.needs.gpu:
        return gpu_step_bytes(manifest, target.limits.max_logits) + sum(target.scratch)
    matrices = [x for x in manifest.layouts[target.layout].weights if x.streamed and x.packed]
    widest = max((x.shape[0] * x.share for x in matrices if x.shape[0] < manifest.vocab_size), default=0)
    floats = sequences * manifest.output_size + LIVE_ACTIVATIONS * target.limits.max_tokens * int(widest)
    return 4 * floats + PROCESS_BYTES + TOKENIZER_GROWTH * manifest.files[f"{TOKENIZER}/tokenizer.json"].size
