"""Run a graph and its canonical form in ONNX Runtime, and refuse the rewrite if they differ.

One token after a made-up past reaches any position for the cost of that token. Both graphs run a stage at a time, so
that memory never holds the model in float32.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.onnx.interface import (
    Arrays,
    Interface,
    inputs_of,
    numpy_type,
    past_shape,
    read_interface,
)
from precast.compiler.graph.onnx_file import INLINE_BYTES, tensor_of
from precast.compiler.progress import Progress
from precast.quantize.constants import constant_shape, initializer_of, is_constant, read_constant
from precast.quantize.session import Session, StageError
from precast.quantize.stages import Stage, link_stages
from precast.runtime.errors import ModelError
from precast.runtime.system import hardware

PROMPT = 12
FAR = 8192  # how long the past is, unless the context is shorter or a window is longer
LONG_TEXT = 300  # an encoder's, which is longer than the windows that encoders have
FIRST_WORD = 4  # RoBERTa gives its padding token, which comes before, no position of its own
FEW_LABELS = 16  # their logits have no spread to speak of
STAGE_WEIGHTS = 1 << 24
NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
PLAIN_SETTINGS = {"accuracy_level": 1, "sliding_window_cache": 0}  # activations in float, and a past that is not a ring


def measure_difference(
    original: Interface, graph: ir.Graph, pasts: Mapping[ir.Value, ir.Value], context: int, display: Progress
) -> float:
    """Return the largest error of any token's logits, as a share of their spread.

    `pasts` maps the original's past keys and values to `graph`'s.
    """
    canonical = read_interface(graph)
    original_states, canonical_states = (
        _make_inputs(original, canonical, pasts, context) if pasts else _make_texts(original, canonical, context)
    )
    original_stages = _split(original)
    canonical_stages = _split(canonical)
    with display.bar("Comparing with ONNX Runtime", len(original_stages) + len(canonical_stages)) as bar:
        expected = _run(original_stages, original_states, bar.update)
        actual = _run(canonical_stages, canonical_states, bar.update)
    if not all(np.isfinite(logits).all() for logits in expected):
        raise ModelError("The graph's logits are NaN or infinite in ONNX Runtime. Check its weights.")
    return float(np.max([_difference(*pair) for pair in zip(expected, actual, strict=True)]))


def _make_inputs(
    original: Interface, canonical: Interface, pasts: Mapping[ir.Value, ir.Value], context: int
) -> tuple[list[Arrays], list[Arrays]]:
    """Return each graph's inputs for the same two calls: a short prompt, and one token after a long random past."""
    random = np.random.default_rng(0)
    windows = sorted({x.as_int() for node in canonical.nodes if (x := node.attributes.get("left_window_size"))})
    far = min(context, max([FAR, *(window + PROMPT for window in windows)]))
    vocab_size = _table_rows(canonical.tokens)
    calls: tuple[list[Arrays], list[Arrays]] = [], []
    for past, count in ((0, min(PROMPT, context)), (far - 1, 1)):
        tokens = random.integers(vocab_size, size=(1, count))
        for side, own in zip((original, canonical), calls, strict=True):
            given = side.settings_for(past, count) | {side.tokens: tokens.astype(numpy_type(side.tokens))}
            own.append({x: _widened(array) for x, array in given.items()})
        shared = {}  # layers share their past, to save memory
        for number, (theirs, ours) in enumerate(pasts.items()):
            is_value = number % 2
            shape = past_shape(ours, past)
            if (is_value, shape) not in shared:
                array = random.standard_normal(shape, np.float32)
                shared[is_value, shape] = _mark_edges(array, windows) if is_value else array * np.float32(0.5)
            calls[0][-1][theirs] = calls[1][-1][ours] = shared[is_value, shape]
    return calls


def _make_texts(original: Interface, canonical: Interface, context: int) -> tuple[list[Arrays], list[Arrays]]:
    """Return each encoder's inputs for the same two texts, a short one and a long one, each with two token types."""
    random = np.random.default_rng(0)
    calls: tuple[list[Arrays], list[Arrays]] = [], []
    for count in (min(PROMPT, context), min(LONG_TEXT, context)):
        tokens = random.integers(FIRST_WORD, _table_rows(canonical.tokens), size=(1, count))
        types = np.arange(count)[None] * min(_table_rows(canonical.token_types), 2) // count
        for side, own in zip((original, canonical), calls, strict=True):
            ids = {
                x: array.astype(numpy_type(x)) for x, array in ((side.tokens, tokens), (side.token_types, types)) if x
            }
            own.append({x: _widened(array) for x, array in (side.settings_for(0, count) | ids).items()})
    return calls


def _table_rows(ids: ir.Value | None) -> int:
    """Return how many values an input of a canonical graph can have, by the tables that it is looked up in."""
    tables = [node.inputs[0] for node in (ids.consumers() if ids else ())]
    return min((constant_shape(table)[0] for table in tables if table), default=1)


def _mark_edges(values: NDArray[np.float32], windows: Sequence[int]) -> NDArray[np.float32]:
    """Make the values large at the start and at each window's edge, or one key among thousands would not show."""
    past = values.shape[2]
    for window in (*windows, past):
        values[:, :, max(past - window - 1, 0) : max(past - window + 1, 0)] *= np.clip(window / 8, 1, 1000)
    return values


def _difference(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    """Return the largest relative error of a token's logits. An original may give only the last token's."""
    expected = expected.reshape(-1, expected.shape[-1])
    error = np.sqrt(np.mean(np.square(actual[0, -len(expected) :] - expected), axis=-1))
    return float(np.max(error / np.maximum(expected.std(axis=-1), 1 if expected.shape[-1] <= FEW_LABELS else 1e-6)))


def _split(interface: Interface) -> list[Stage]:
    """Cut any graph into stages of about `STAGE_WEIGHTS` weights."""
    groups: list[list[ir.Node]] = [[]]
    weights = 0
    for node in interface.nodes:
        if not is_constant(node.outputs[0]):
            own = sum(tensor_of(initializer_of(x)).size for x in inputs_of(node) if is_constant(x))
            if weights and own > INLINE_BYTES and weights + own > STAGE_WEIGHTS:
                groups.append([])
                weights = 0
            groups[-1].append(node)
            weights += own
    return link_stages(groups, [interface.logits], is_constant, inputs_of)


def _run(stages: list[Stage], states: list[Arrays], on_stage: Callable[[], object]) -> list[NDArray[Any]]:
    """Return the logits of each call."""
    for stage in stages:
        try:
            states = _run_stage(stage, states)
        except StageError as error:
            raise ModelError(
                f"ONNX Runtime cannot run the graph on a CPU ({error.reason}), so Precast cannot check its "
                "reading of it. Export it again for the CPU, with a past of any length."
            ) from error
        on_stage()
    return [state[stages[-1].kept[0]] for state in states]


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.float32) if ir.DataType.from_numpy(array.dtype) in NARROW else array


def _compute_in_float32(nodes: Iterable[onnx.NodeProto]) -> None:
    """Make the nodes compute in float32: the noise of narrower types would hide a misreading, or pass for one."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.name in PLAIN_SETTINGS:
                attribute.i = PLAIN_SETTINGS[attribute.name]
            elif attribute.name == "to" and attribute.i in NARROW:
                attribute.i = ir.DataType.FLOAT
            for tensor in (attribute.t, *attribute.g.initializer):
                if tensor.data_type in NARROW:
                    tensor.CopyFrom(
                        onnx.numpy_helper.from_array(_widened(onnx.numpy_helper.to_array(tensor)), tensor.name)
                    )
            for value in (*attribute.g.output, *attribute.g.value_info):
                value.ClearField("type")
            _compute_in_float32(attribute.g.node)


def _run_stage(stage: Stage, states: list[Arrays]) -> list[Arrays]:
    """Run a stage unoptimized. Shapes and axes stay initializers, as do 4-bit codes, which cannot be fed."""
    constants = {str(x.name): np.asarray(_widened(read_constant(x, {})), order="C") for x in stage.constants}
    fed = {name: x for name, x in constants.items() if x.nbytes > INLINE_BYTES and x.dtype.isbuiltin == 1}
    inputs = fed | {str(value.name): states[0][value] for value in stage.inputs}
    nodes = [ir.serde.serialize_node(node) for node in stage.nodes]
    _compute_in_float32(nodes)
    session = Session(
        nodes,
        {name: (array.dtype, None) for name, array in inputs.items()},
        [str(value.name) for value in stage.outputs],
        stage.opsets,
        hardware.usable_cpus(),
        initializers=[onnx.numpy_helper.from_array(x, name) for name, x in constants.items() if name not in fed],
        optimize=False,
    )
    return [stage.run(session, fed, state) for state in states]
