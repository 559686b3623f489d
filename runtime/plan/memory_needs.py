"""How much memory a plan needs to run some sequences of a given length."""

from numbers import Integral

from msgspec import Struct

from precast.runtime.params import check_number
from precast.runtime.plan.cache_costs import CacheCosts
from precast.runtime.plan.cache_size import SNAPSHOTS_PER_SEQUENCE, max_snapshots
from precast.runtime.plan.folder import TOKENIZER
from precast.runtime.plan.manifest import Manifest, TargetInfo

# These three were fitted to the resident memory of `precast run` on x86-64.
PROCESS_BYTES = 64 << 20  # Python and its libraries
TOKENIZER_GROWTH = 18  # the bytes of a loaded tokenizer for each byte of its file
LIVE_ACTIVATIONS = 4  # tensors as wide as the widest matrix, at once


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


def _working_bytes(manifest: Manifest, target: TargetInfo, sequences: int) -> int:
    if target.needs.gpu:
        return 4 * target.limits.max_logits * manifest.output_size + sum(target.scratch)
    matrices = [x for x in manifest.layouts[target.layout].weights if x.streamed and x.packed]
    widest = max((x.shape[0] * x.share for x in matrices if x.shape[0] < manifest.vocab_size), default=0)
    floats = sequences * manifest.output_size + LIVE_ACTIVATIONS * target.limits.max_tokens * int(widest)
    return 4 * floats + PROCESS_BYTES + TOKENIZER_GROWTH * manifest.files[f"{TOKENIZER}/tokenizer.json"].size
