"""Join a layer's experts into one wide matrix, however the checkpoint stores them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.compiler.graph.file_tensor import FileTensor
from precast.quantize.formats import GROUP, format_of
from precast.quantize.weight import Reader, Weight
from precast.runtime.errors import ModelError

OUTPUTS, INPUTS = range(2)


def split_stacks(gate_up: FileTensor, down: FileTensor) -> list[list[Weight]]:
    """Return the gates, the ups and the downs, from two tensors that are each [experts, outputs, inputs]."""
    experts, hidden_size, size = down.shape
    half = (experts, size, hidden_size)
    return [
        [Weight(format_of(gate_up.dtype), half, lambda: gate_up.read()[:, :size])],
        [Weight(format_of(gate_up.dtype), half, lambda: gate_up.read()[:, size:])],
        [Weight(format_of(down.dtype), down.shape, down.read)],
    ]


def join_experts(name: str, weights: Sequence[Weight], axis: int, padding: int) -> Weight:
    """Put experts end to end along their `OUTPUTS` or `INPUTS`, each followed by `padding` zeros.

    A weight may be a stack of several experts, [experts, outputs, inputs].
    """
    first = weights[0]
    if not all(_are_alike(weight, first) for weight in weights) or (padding and first.format.is_quantized):
        raise ModelError(
            f"The experts of {name} are not all in one format, in groups of {GROUP} consecutive inputs "
            "(act-order is not). Compile from the unquantized model."
        )
    experts = sum(math.prod(weight.shape[:-2]) for weight in weights)
    shape = list(first.shape[-2:])
    shape[axis] = experts * (shape[axis] + padding)
    g_idx = first.g_idx
    if axis == INPUTS and g_idx is not None:
        groups_each = int(first.groups[-1]) + 1
        g_idx = np.concatenate([first.groups + expert * groups_each for expert in range(experts)])
    parts: dict[str, Any] = {
        role: _joined([weight.parts[role] for weight in weights], axis, padding) for role in first.parts
    }
    segments = experts if axis == INPUTS and not first.format.span else 1
    return Weight(first.format, tuple(shape), **parts, g_idx=g_idx, segments=segments)


def _are_alike(weight: Weight, first: Weight) -> bool:
    in_order = bool((np.diff(weight.groups) >= 0).all())
    return in_order and weight.format == first.format and np.array_equal(weight.groups, first.groups)


def _joined(readers: Sequence[Reader], axis: int, padding: int) -> Reader:
    def read() -> NDArray[Any]:
        parts = [part for array in (reader() for reader in readers) for part in array.reshape(-1, *array.shape[-2:])]
        widths = [(0, padding if own == axis else 0) for own in (OUTPUTS, INPUTS)]
        return np.concatenate([np.pad(part, widths) for part in parts] if padding else parts, axis)

    return read
