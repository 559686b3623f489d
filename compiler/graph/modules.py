"""Label a `MatMul` with the checkpoint's module that it computes. Adapters find their matrices by these labels."""

from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from precast.runtime.plan.modules import ModuleRows

MODULE_LABEL = "precast.module"

Rows = slice | np.ndarray[Any, Any]


def label_module(node: ir.Node, module: str, outputs: int, rows: Rows, output_scales: str | None) -> None:
    """Record that a node's result, times any scales, is these `rows` of a module's product with its input."""
    kept = np.arange(outputs)[rows]
    runs = tuple((int(run[0]), int(run[-1]) + 1) for run in np.split(kept, np.flatnonzero(np.diff(kept) != 1) + 1))
    node.metadata_props[MODULE_LABEL] = msgspec.json.encode(ModuleRows(module, outputs, runs, output_scales)).decode()


def read_module(node: ir.Node) -> ModuleRows | None:
    """Return a node's label, unless it has none that makes sense."""
    try:
        rows = msgspec.json.decode(node.metadata_props.get(MODULE_LABEL, "null"), type=ModuleRows | None)
    except msgspec.DecodeError:
        return None
    return rows if rows and all(0 <= start < stop <= rows.outputs for start, stop in rows.runs) else None
