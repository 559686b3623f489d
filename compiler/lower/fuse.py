"""Fuse operations, so that a layer is five kernel calls. Each pass takes a list whose last output is the logits."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from precast.compiler.lower.by_expert import split_matrix
from precast.compiler.lower.generic import Generic
from precast.quantize.formats import GROUP
from precast.targets import ops
from precast.targets.codegen.epilogue import matrices

Ops = list[ops.Op]

LARGEST_FORMULA = 64  # inlining copies a formula for each use, which would otherwise grow without bound


def remove_dead_ops(program: Ops) -> Ops:
    """Drop the operations that the logits do not depend on."""
    needed: set[ops.Operand] = set(program[-1].outputs)
    kept = []
    for op in reversed(program):
        if needed.intersection(op.outputs):
            needed.update(ops.inputs(op))
            kept.append(op)
    return kept[::-1]


def end_with_kernel(program: Ops) -> Ops:
    """Copy the result of a last `Generic`, since only our own kernels can write into the caller's logits."""
    if not isinstance(program[-1], Generic):
        return program
    (result,) = program[-1].outputs
    return [*program, ops.Map((replace(result, name="logits"),), result)]


def take_wanted_rows(program: Ops) -> Ops:
    """After the last attention no token affects another, so go on with only those whose logits are wanted."""
    per_token = (ops.Attend, ops.Rotate, ops.Embed, ops.Sinusoid)  # these read an input as long as the whole step
    cut = 1 + max(i for i, op in enumerate(program) if isinstance(op, per_token))
    needed = {x for op in program[cut:] for x in ops.inputs(op)} | set(program[-1].outputs)
    crossing = [x for op in program[:cut] for x in op.outputs if x in needed]
    taken = {x: replace(x, name=f"{x.name}_wanted") for x in crossing}
    takes = [ops.TakeWanted((taken[x],), x) for x in sorted(crossing, key=lambda x: x in program[-1].outputs)]
    return [*program[:cut], *takes, *(ops.substitute(op, taken) for op in program[cut:])]


def inline_formulas(program: Ops) -> Ops:
    """Fold an element-wise result into the one formula that uses it."""
    readers, kept = _readers(program), dict(enumerate(program))
    moved_to: dict[int, int] = {}
    for i, op in reversed(list(enumerate(program))):
        places = {moved_to.get(reader, reader) for reader in readers[op.outputs[0]]}
        if isinstance(op, ops.Map) and len(places) == 1 and isinstance(user := kept[place := places.pop()], ops.Map):
            inlined = ops.substitute(user, {op.outputs[0]: op.formula})
            if _size(inlined.formula) <= LARGEST_FORMULA:
                kept[place], moved_to[i] = inlined, place
                del kept[i]
    return list(kept.values())


def absorb_products(program: Ops) -> Ops:
    """Turn a formula into the epilogue of the matmuls that only it uses, if they share an input."""
    readers, kept = _readers(program), dict(enumerate(program))
    matmuls = {op.outputs[0]: (i, op) for i, op in enumerate(program) if isinstance(op, ops.Linear)}
    for i, op in enumerate(program):
        if isinstance(op, ops.Map):
            own = [matmuls[x] for x in ops.inputs(op) if isinstance(x, ops.Rows) and x in matmuls and readers[x] == {i}]
            if own:
                own = [(place, matmul) for place, matmul in own if matmul.input == own[-1][1].input]
                formula = ops.substitute(op.formula, {matmul.outputs[0]: matmul.formulas[0] for _, matmul in own})
                kept[i] = ops.Linear(op.outputs, own[0][1].input, (formula,))
                for place, _ in own:
                    del kept[place]
    return list(kept.values())


def skip_unchosen_experts(program: Ops) -> Ops:
    """Join two matmuls between which runs of features are weighted by a `Route`, and so are mostly zero."""
    readers, kept = _readers(program), dict(enumerate(program))
    made_at: dict[ops.Operand, int] = {op.outputs[0]: i for i, op in enumerate(program)}
    for i, op in enumerate(program):
        if not (isinstance(op, Generic) and op.operator == "Mul" and all(x in made_at for x in op.arguments)):
            continue
        (routing, by_expert), (features, shape) = sorted(zip(op.arguments, op.shapes, strict=True), key=lambda x: x[1])
        route, first, users = program[made_at[routing]], program[made_at[features]], list(readers[op.outputs[0]])
        if not (isinstance(route, ops.Route) and isinstance(first, ops.Linear) and readers[features] == {i}):
            continue
        experts, last = route.scores.width, program[users[0]] if len(users) == 1 else None
        whole_groups = by_expert == (experts, 1) and shape[0] == experts and shape[1] % GROUP == 0
        if whole_groups and isinstance(last, ops.Linear) and last.input == op.outputs[0] and len(matrices(last)) == 1:
            (whole,) = matrices(last)
            down = split_matrix(whole, experts)
            formula = ops.substitute(last.formulas[0], {whole: down})
            fused = ops.Experts(
                last.outputs, first.input, route.outputs[0], route.chosen, first.formulas[0], down, formula
            )
            if last.input not in ops.inputs(fused) and kept[made_at[features]] is first:
                kept[users[0]] = fused
                del kept[i], kept[made_at[features]]
    return list(kept.values())


def merge_siblings(program: Ops) -> Ops:
    """Run matmuls of one input as one kernel, which rounds that input once."""
    merged: Ops = []
    made_at: dict[ops.Operand, int] = {}
    latest: dict[ops.Rows, int] = {}  # by input
    for op in program:
        place = latest.get(op.input) if isinstance(op, ops.Linear) and op is not program[-1] else None
        if place is not None and all(made_at.get(x, -1) < place for x in ops.inputs(op)):
            elder = merged[place]
            assert isinstance(elder, ops.Linear) and isinstance(op, ops.Linear)
            merged[place] = replace(elder, outputs=elder.outputs + op.outputs, formulas=elder.formulas + op.formulas)
        else:
            place = len(merged)
            merged.append(op)
            if isinstance(op, ops.Linear):
                latest[op.input] = place
        made_at.update(dict.fromkeys(op.outputs, place))
    return merged


def absorb_norms(program: Ops) -> Ops:
    """Normalize in the prologue of the matmul that alone reads the result."""

    def absorb(norm: ops.Op, user: ops.Op) -> ops.Op | None:
        if isinstance(norm, ops.Normalize) and isinstance(user, ops.Linear) and user.input == norm.outputs[0]:
            plain = norm.norm.scale.shape == (norm.input.width,) and not norm.centred
            return replace(user, input=norm.input, norm=norm.norm) if plain and user.norm is None else None
        return None

    return _absorb_into_reader(program, absorb)


def absorb_rotations(program: Ops) -> Ops:
    """Rotate queries and keys as attention reads them."""

    def absorb(rotate: ops.Op, user: ops.Op) -> ops.Op | None:
        if isinstance(rotate, ops.Rotate) and isinstance(user, ops.Attend):
            if rotate.rotary.head_dim != user.cache.head_dim:
                return None
            if user.query == rotate.outputs[0] and user.query_rotary is None:
                return replace(user, query=rotate.input, query_rotary=rotate.rotary)
            if user.key == rotate.outputs[0] and user.key_rotary is None:
                return replace(user, key=rotate.input, key_rotary=rotate.rotary)
        return None

    return _absorb_into_reader(program, absorb)


def _absorb_into_reader(program: Ops, absorb: Callable[[ops.Op, ops.Op], ops.Op | None]) -> Ops:
    readers, kept = _readers(program), dict(enumerate(program))
    for i, op in enumerate(program):
        if len(places := readers[op.outputs[0]]) == 1:
            (place,) = places
            fused = absorb(op, kept[place])
            if fused is not None and op.outputs[0] not in ops.inputs(fused):
                kept[place] = fused
                del kept[i]
    return list(kept.values())


def _readers(program: Ops) -> dict[ops.Operand, set[int]]:
    readers: dict[ops.Operand, set[int]] = defaultdict(set)
    for i, op in enumerate(program):
        for operand in ops.inputs(op):
            readers[operand].add(i)
    return readers


def _size(formula: ops.Formula) -> int:
    return 1 + sum(map(_size, formula.arguments)) if isinstance(formula, ops.Apply) else 1
