"""Print operations as text, one a line, for `compile --dump-ir`."""

import dataclasses
from collections.abc import Sequence

from precast.targets import ops


def format_ops(program: Sequence[ops.Op]) -> str:
    """Return lines such as `value3[72] = Linear(input=value2, ...)`. Fields that have their default are left out."""
    return "".join(f"{', '.join(map(_format_output, op.outputs))} = {_format(op)}\n" for op in program)


def _format_output(output: ops.Rows) -> str:
    return f"{output.name}[{output.width}]"


def _format(tree: object) -> str:
    match tree:
        case ops.MatrixOperand():
            return f"{tree.name}:{tree.format.name}[{tree.outputs}, {tree.inputs}]"
        case ops.Array() | ops.RecurrentState():
            return f"{tree.name}{list(tree.shape)}"
        case ops.Cache():
            return f"{tree.name}:{tree.dtype}[{tree.heads}, {tree.head_dim}]"
        case ops.Operand():
            return tree.name
        case ops.Apply():
            return f"{tree.function}({', '.join(map(_format, tree.arguments))})"
        case tuple():
            return f"[{', '.join(map(_format, tree))}]"
        case float():
            return f"{tree:.7g}"
    if not dataclasses.is_dataclass(tree):
        return str(tree)
    shown = [
        f"{field.name}={_format(getattr(tree, field.name))}"
        for field in dataclasses.fields(tree)
        if field.repr and field.name != "outputs" and getattr(tree, field.name) != field.default
    ]
    return f"{type(tree).__name__}({', '.join(shown)})"
