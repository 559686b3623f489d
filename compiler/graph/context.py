"""Decide how many positions a plan has, and cut the graph's tables to that."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from precast.compiler.graph.onnx_file import lazy_tensor, tensor_of
from precast.runtime.errors import ModelError, OptionError

MAX_POSITIONS = 1 << 24  # RoPE takes a position as float32, which counts exactly up to here
DEFAULT_KEY = "max_context"
LONGEST_KEY = "longest_context"
ROPE_KEY = "context_limited_by"
ROPE_LIMITS = {
    "longrope": " Past that, longrope changes the angles of every earlier token, whose keys are already cached. For a "
    "longer context, compile the model's checkpoint or GGUF file with that --max-context.",
    "dynamic": " Past that, dynamic RoPE changes its frequencies with every token, so cached keys would be out of "
    "date. For a longer context, use yarn or linear scaling.",
}


@dataclass(frozen=True)
class ContextLimits:
    """How many positions a model has. A graph keeps this in its metadata."""

    default: int
    longest: int  # RoPE scaling may let --max-context go past the default
    rope_type: str = ""  # one of `ROPE_LIMITS`, if its angles would change past `longest`

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "ContextLimits | None":
        """Return the limits that a graph states, if it states any."""
        if not (default := metadata.get(DEFAULT_KEY, "")).isdecimal():
            return None
        longest = metadata.get(LONGEST_KEY, "")
        return cls(int(default), int(longest if longest.isdecimal() else default), metadata.get(ROPE_KEY, ""))

    def record(self, model: ir.Model) -> None:
        """Write the limits into the model's metadata."""
        longest = str(self.longest) if self.longest > self.default else ""
        for key, value in {DEFAULT_KEY: str(self.default), LONGEST_KEY: longest, ROPE_KEY: self.rope_type}.items():
            model.metadata_props.pop(key, None)
            if value:
                model.metadata_props[key] = value


def choose_context(limits: ContextLimits | None, asked: int | None) -> int | None:
    """Return `asked` if the model allows it, or the model's default if nothing was asked."""
    if limits and not 0 < limits.default <= MAX_POSITIONS:
        raise ModelError(
            f"The model states a context of {limits.default:,} positions, and Precast takes 1 to {MAX_POSITIONS:,}. "
            "Correct its config.json or its metadata."
        )
    longest = min(limits.longest, MAX_POSITIONS) if limits else MAX_POSITIONS
    if asked is not None and asked > longest:
        reason = ROPE_LIMITS.get(limits.rope_type, "") if limits else ""
        raise OptionError(
            f"The model has {longest:,} positions. Lower --max-context to that.{reason}", field="max_context"
        )
    return asked or (limits.default if limits else None)


def limit_context(model: ir.Model, asked: int | None) -> int:
    """Fix the graph's context at `asked`, or else at the default that its metadata and its rotary tables allow."""
    rotations = [node for node in model.graph if node.op_type == "RotaryEmbedding"]
    tables = {
        x for node in rotations for x in node.inputs[1:3] if x and x.const_value and len(x.const_value.shape) == 2
    }
    limits = ContextLimits.from_metadata(model.metadata_props)
    rows = min((tensor_of(table).shape.numpy()[0] for table in tables), default=None)
    if rows is not None and (limits is None or rows < limits.longest):
        limits = ContextLimits(min(rows, limits.default) if limits else rows, rows)
    if (context := choose_context(limits, asked)) is None:
        raise OptionError("The graph does not say how long its context is. Give --max-context.", field="max_context")
    ContextLimits(context, context, limits.rope_type if limits and context == limits.longest else "").record(model)
    for table in tables:
        _keep_rows(table, context)
    return context


def _keep_rows(table: ir.Value, rows: int) -> None:
    whole = tensor_of(table)
    shape = (rows, whole.shape.numpy()[1])
    table.const_value = lazy_tensor(str(table.name), whole.dtype, shape, lambda: whole.numpy()[:rows])
    table.shape = ir.Shape(shape)
