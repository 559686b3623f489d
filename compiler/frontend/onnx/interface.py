"""What another exporter's graph takes and gives, and which of its values depend on the tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.runtime.errors import ModelError

Arrays = dict[ir.Value, NDArray[Any]]

_SETTINGS: dict[str, tuple[int, Callable[[int, int], Any]]] = {
    "attention_mask": (2, lambda past, count: np.ones((1, past + count))),
    "position_ids": (2, lambda past, count: past + np.arange(count)[None]),
    "cache_position": (1, lambda past, count: past + np.arange(count)),
    "token_type_ids": (2, lambda past, count: np.zeros((1, count))),
    "num_logits_to_keep": (0, lambda past, count: 0),
}
"""The other inputs that a decoder may have: each one's rank, and its value for one sequence with no padding."""

RESULTS = ("logits", "sentence_embedding", "last_hidden_state")
"""The outputs that are preferred to a graph's first."""

_KNOWN_OBSTACLES = {
    "encoder_hidden_states": "is half of an encoder-decoder. Give Precast a causal language model",
    "inputs_embeds": "takes embeddings, and Precast feeds it tokens. Export it again with its embedding",
    "use_cache_branch": "merges two decoders in an If. Export it again with a current optimum-onnx, which writes one",
}


@dataclass(frozen=True)
class Interface:
    """A graph's inputs and result. All but the past are known by name: nothing else tells a mask from positions."""

    tokens: ir.Value
    pasts: tuple[ir.Value, ...]
    settings: tuple[ir.Value, ...]
    logits: ir.Value
    nodes: tuple[ir.Node, ...]  # those that the logits depend on, in order
    activations: frozenset[ir.Value]  # the values that depend on the tokens or the past, and not only on their shapes

    @property
    def token_types(self) -> ir.Value | None:
        """The input that tells an encoder's two texts apart. A decoder's is a setting like any other."""
        return next((x for x in self.settings if x in self.activations), None)

    @property
    def length(self) -> int | None:
        """The number of tokens, if the graph takes no other."""
        return _fixed_size(self.tokens, 1)

    def settings_for(self, past: int, count: int) -> Arrays:
        """Return the mask, the positions and the like for `count` tokens that follow `past` others."""
        return {x: np.asarray(_SETTINGS[str(x.name)][1](past, count), numpy_type(x)) for x in self.settings}


def read_interface(graph: ir.Graph) -> Interface:
    """Return a graph's interface, or refuse a graph that could not be called as a decoder."""
    named = {str(value.name): value for value in graph.inputs}
    if name := min(named.keys() & _KNOWN_OBSTACLES, default=None):
        raise ModelError(f"The graph has an input {name}, so it {_KNOWN_OBSTACLES[name]}.")
    if (tokens := named.pop("input_ids", None)) is None:
        raise ModelError(
            f"The graph has no input_ids among its inputs ({', '.join(list(named)[:4])}). If it is a language model, "
            "export it again with input_names that start input_ids, attention_mask, position_ids."
        )
    pasts = tuple(x for name, x in named.items() if name not in _SETTINGS and _rank(x) == 4 and _is_float(x))
    settings = tuple(x for x in named.values() if x not in pasts)
    for value in settings:
        if value.name not in _SETTINGS or _rank(value) not in (None, _SETTINGS[value.name][0]):
            raise ModelError(
                f"Precast cannot tell what to give the graph's input {value.name} {value.shape}. Export it again with "
                "input_ids, attention_mask and position_ids of [batch, tokens], and a key and a value for each layer."
            )
    for value, axis in ((tokens, 1), *((past, 2) for past in pasts)) if pasts else ():
        if length := _fixed_size(value, axis):
            raise ModelError(
                f"The graph's input {value.name} has a fixed length of {length}. Export it again with that "
                "axis dynamic (dynamic_shapes or dynamic_axes, in torch.onnx.export)."
            )
    logits = next((value for name in RESULTS for value in graph.outputs if value.name == name), graph.outputs[0])
    nodes = needed_nodes(graph, logits)
    activations = {tokens, *(pasts or [x for x in settings if x.name == "token_type_ids"])}
    for node in nodes:
        finds_padding = node.op_type == "Equal" and node.inputs[0] is tokens  # of which there is none
        if node.op_type not in ("Shape", "Size") and not finds_padding and activations.intersection(inputs_of(node)):
            activations.update(node.outputs)
    return Interface(tokens, pasts, settings, logits, nodes, frozenset(activations))


def needed_nodes(graph: ir.Graph, result: ir.Value) -> tuple[ir.Node, ...]:
    """Return the nodes that `result` depends on, in order."""
    needed = {result}
    nodes = []
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            needed.update(inputs_of(node))
            nodes.append(node)
    return tuple(reversed(nodes))


def inputs_of(node: ir.Node) -> Iterator[ir.Value]:
    """Yield a node's inputs, and the values that its branches take from around it."""
    yield from filter(None, node.inputs)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from (x for inner in attribute.as_graph() for x in inputs_of(inner) if x.graph is not inner.graph)


def numpy_type(value: ir.Value) -> np.dtype[Any]:
    """Return the NumPy type of an input of the graph."""
    assert value.dtype is not None
    return value.dtype.numpy()


def past_shape(value: ir.Value, length: int) -> tuple[int, ...]:
    """Return the shape of a past input for one sequence of `length`. A size that is left open is taken as 1."""
    return 1, _fixed_size(value, 1) or 1, length, _fixed_size(value, 3) or 1


def _fixed_size(value: ir.Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape is not None and axis < len(value.shape) else None
    return size if isinstance(size, int) else None


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()
