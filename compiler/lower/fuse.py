"""The passes over operations, which leave five kernel calls a layer. `program.PASSES` has their order.

Each pass takes and returns a list of operations whose last output is the logits.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from precast.compiler.lower.by_expert import split_matrix
from precast.compiler.lower.generic import Generic
from precast.quantize.formats import GROUP
from precast.targets import ops

Ops = list[ops.Op]

MAX_EPILOGUE_TERMS = 64  # inlining copies an expression for each use, so it would otherwise grow without bound


def remove_dead_ops(program: Ops) -> Ops:
    """Drop the operations that the logits do not depend on."""
    needed: set[ops.Operand] = set(program[-1].outputs)
    kept = []
    for op in reversed(program):
        stored = [op.cache] if isinstance(op, ops.Attend) and op.key else []  # a later layer may read it
        if needed.intersection([*op.outputs, *stored]):
            needed.update(ops.inputs(op))
            kept.append(op)
    return kept[::-1]


def end_with_kernel(program: Ops) -> Ops:
    """Copy the result of a last `Generic`, since only our own kernels can write into the caller's logits.

    The same goes for a last `Pool`, whose positions are gathered as for any operation but the last.
    """
    if not isinstance(program[-1], Generic | ops.Pool):
        return program
    (result,) = program[-1].outputs
    return [*program, ops.Map((replace(result, name="logits"),), result)]


def gather_logits_rows(program: Ops) -> Ops:
    """Keep only the rows in `logits_indices` after the last operation that stores anything for later tokens.

    Layers that only read an earlier layer's cache come after that, and so are skipped for most of a prompt. Pooling
    that picks one token moves up to the same place.
    """
    pool = next((op for op in program if isinstance(op, ops.Pool)), None)
    if pool and pool.mode not in ("cls", "lasttoken"):
        return program
    program = [ops.Map(pool.outputs, pool.input) if pool and op is pool else op for op in program]
    gather = partial(ops.Pool, mode="cls") if pool and pool.mode == "cls" else ops.GatherRows
    cut = 1 + max(i for i, op in enumerate(program) if ops.writes_state(op) or isinstance(op, ops.AttendWhole))
    needed = {x for op in program[cut:] for x in ops.inputs(op)} | set(program[-1].outputs)
    crossing = [x for op in program[:cut] for x in op.outputs if x in needed]
    gathered = {x: replace(x, name=f"{x.name}_gathered") for x in crossing}
    gathers = [gather((gathered[x],), x) for x in sorted(crossing, key=lambda x: x in program[-1].outputs)]
    return [*program[:cut], *gathers, *(ops.substitute(op, gathered) for op in program[cut:])]


def inline_elementwise(program: Ops) -> Ops:
    """Inline an element-wise operation into the one element-wise operation that reads it."""
    readers = _readers(program)
    kept = dict(enumerate(program))
    moved_to: dict[int, int] = {}
    for i, op in reversed(list(enumerate(program))):
        places = {moved_to.get(reader, reader) for reader in readers[op.outputs[0]]}
        if not isinstance(op, ops.Map) or len(places) != 1:
            continue
        (place,) = places
        if isinstance(user := kept[place], ops.Map):
            inlined = ops.substitute(user, {op.outputs[0]: op.epilogue})
            if _size(inlined.epilogue) <= MAX_EPILOGUE_TERMS:
                kept[place] = inlined
                moved_to[i] = place
                del kept[i]
    return list(kept.values())


def fuse_convolution_epilogues(program: Ops) -> Ops:
    """Make an element-wise operation the epilogue of the convolution that only it reads."""

    def fuse(convolve: ops.Op, user: ops.Op) -> ops.Op | None:
        if isinstance(convolve, ops.Convolve) and isinstance(user, ops.Map):
            epilogue = ops.substitute(user.epilogue, {convolve.outputs[0]: convolve.epilogue})
            return replace(convolve, outputs=user.outputs, epilogue=epilogue)
        return None

    return _fuse_into_reader(program, fuse)


def fuse_epilogues(program: Ops) -> Ops:
    """Make an element-wise operation the epilogue of the matmuls that only it reads, if they share an input."""
    readers = _readers(program)
    kept = dict(enumerate(program))
    matmuls = {op.outputs[0]: (i, op) for i, op in enumerate(program) if isinstance(op, ops.Linear)}
    for i, op in enumerate(program):
        if isinstance(op, ops.Map):
            own = [matmuls[x] for x in ops.inputs(op) if isinstance(x, ops.Rows) and x in matmuls and readers[x] == {i}]
            if own:
                own = [(place, matmul) for place, matmul in own if matmul.input == own[-1][1].input]
                epilogue = ops.substitute(op.epilogue, {matmul.outputs[0]: matmul.epilogues[0] for _, matmul in own})
                kept[i] = ops.Linear(op.outputs, own[0][1].input, (epilogue,))
                for place, _ in own:
                    del kept[place]
    return list(kept.values())


def fuse_moe(program: Ops) -> Ops:
    """Replace a wide MLP whose features are weighted by a `Route` with an `MoE`, which runs only the top k."""
    readers = _readers(program)
    kept = dict(enumerate(program))
    made_at: dict[ops.Operand, int] = {op.outputs[0]: i for i, op in enumerate(program)}
    for i, op in enumerate(program):
        if not (isinstance(op, Generic) and op.operator == "Mul" and all(x in made_at for x in op.arguments)):
            continue
        # The routing weights are [experts, 1], and the features [experts, intermediate_size].
        by_shape = sorted(zip(op.arguments, op.shapes, strict=True), key=lambda argument: argument[1])
        (routing, routing_shape), (features, shape) = by_shape
        route = program[made_at[routing]]
        up = program[made_at[features]]
        users = list(readers[op.outputs[0]])
        if not (isinstance(route, ops.Route) and isinstance(up, ops.Linear) and readers[features] == {i}):
            continue
        num_experts = route.scores.width
        if routing_shape != (num_experts, 1) or shape[0] != num_experts or shape[1] % GROUP:
            continue
        last = program[users[0]] if len(users) == 1 else None
        if isinstance(last, ops.Linear) and last.input == op.outputs[0] and len(ops.matrices(last)) == 1:
            (whole,) = ops.matrices(last)
            down = split_matrix(whole, num_experts)
            epilogue = ops.substitute(last.epilogues[0], {whole: down})
            fused = ops.MoE(last.outputs, up.input, route.outputs[0], route.top_k, up.epilogues[0], down, epilogue)
            splits = whole.experts == num_experts or not whole.format.is_rotated  # or else blocks span two experts
            if splits and last.input not in ops.inputs(fused) and kept[made_at[features]] is up:
                kept[users[0]] = fused
                del kept[i], kept[made_at[features]]
    return list(kept.values())


def merge_matmuls(program: Ops) -> Ops:
    """Merge the matmuls of one input, such as Q, K and V, into one kernel, which quantizes that input once."""
    merged: Ops = []
    made_at: dict[ops.Operand, int] = {}
    latest: dict[ops.Rows, int] = {}  # where the last matmul of each input stands in `merged`
    for op in program:
        place = latest.get(op.input) if isinstance(op, ops.Linear) and op is not program[-1] else None
        if place is not None and all(made_at.get(x, -1) < place for x in ops.inputs(op)):
            earlier = merged[place]
            assert isinstance(earlier, ops.Linear) and isinstance(op, ops.Linear)
            merged[place] = replace(
                earlier, outputs=earlier.outputs + op.outputs, epilogues=earlier.epilogues + op.epilogues
            )
        else:
            place = len(merged)
            merged.append(op)
            if isinstance(op, ops.Linear):
                latest[op.input] = place
            elif isinstance(op, ops.Attend):  # an input that every layer multiplies would make one huge kernel
                latest.clear()
        made_at.update(dict.fromkeys(op.outputs, place))
    return merged


def fuse_norms(program: Ops) -> Ops:
    """Move an RMS norm into the prologue of the matmul that alone reads it."""

    def fuse(norm: ops.Op, user: ops.Op) -> ops.Op | None:
        if isinstance(norm, ops.Normalize) and isinstance(user, ops.Linear) and user.input == norm.outputs[0]:
            plain = norm.norm.scale.shape == (norm.input.width,) and not norm.centred
            return replace(user, input=norm.input, norm=norm.norm) if plain and user.norm is None else None
        return None

    return _fuse_into_reader(program, fuse)


def fuse_rope(program: Ops) -> Ops:
    """Move RoPE into attention, which then applies it as it reads the queries and keys."""

    def fuse(rotate: ops.Op, user: ops.Op) -> ops.Op | None:
        if isinstance(rotate, ops.Rotate) and isinstance(user, ops.Attend):
            if rotate.rotary.head_dim != user.cache.head_dim:
                return None
            if user.query == rotate.outputs[0] and user.query_rotary is None:
                return replace(user, query=rotate.input, query_rotary=rotate.rotary)
            if user.key == rotate.outputs[0] and user.key_rotary is None:
                return replace(user, key=rotate.input, key_rotary=rotate.rotary)
        return None

    return _fuse_into_reader(program, fuse)


def _fuse_into_reader(program: Ops, fuse: Callable[[ops.Op, ops.Op], ops.Op | None]) -> Ops:
    """Replace an operation and its only reader with `fuse(op, reader)`, unless that returns None."""
    readers = _readers(program)
    kept = dict(enumerate(program))
    for i, op in enumerate(program):
        if len(places := readers[op.outputs[0]]) == 1:
            (place,) = places
            fused = fuse(op, kept[place])
            if fused is not None and op.outputs[0] not in ops.inputs(fused):
                kept[place] = fused
                del kept[i]
    return list(kept.values())


def _readers(program: Ops) -> dict[ops.Operand, set[int]]:
    """Return the indices of the operations that read each operand."""
    readers: dict[ops.Operand, set[int]] = defaultdict(set)
    for i, op in enumerate(program):
        for operand in ops.inputs(op):
            readers[operand].add(i)
    return readers


def _size(epilogue: ops.Epilogue) -> int:
    return 1 + sum(map(_size, epilogue.arguments)) if isinstance(epilogue, ops.Apply) else 1
