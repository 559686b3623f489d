"""Run a graph and its canonical form in ONNX Runtime, and refuse the rewrite if they differ.

One token after a made-up past reaches any position for the cost of that token. Both graphs run a stage at a time, so
that memory never holds the model in float32.
"""

import os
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
from precast.compiler.graph.canonical import IR_VERSION
from precast.compiler.graph.fold import is_constant
from precast.compiler.graph.onnx_file import INLINE_BYTES, tensor_of
from precast.compiler.progress import Progress
from precast.quantize.stages import initializer_of, read_constant
from precast.runtime.errors import ModelError
from precast.runtime.system import hardware

PROMPT = 12
FAR = 8192  # how long the past is, unless the context is shorter or a window is longer
STAGE_WEIGHTS = 1 << 24
NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
PLAIN_SETTINGS = {"accuracy_level": 1, "sliding_window_cache": 0}  # activations in float, and a past that is not a ring


def measure_difference(
    original: Interface, graph: ir.Graph, pasts: Mapping[ir.Value, ir.Value], context: int, display: Progress
) -> float:
    """The largest error of any token's logits, as a share of their spread. `pasts` maps the original's to `graph`'s."""
    canonical, random = read_interface(graph), np.random.default_rng(0)
    windows = sorted({x.as_int() for node in graph if (x := node.attributes.get("left_window_size"))})
    far = min(context, max([FAR, *(window + PROMPT for window in windows)]))
    vocabulary = (canonical.logits.shape or [])[-1]
    assert isinstance(vocabulary, int)
    calls: tuple[list[Arrays], list[Arrays]] = [], []
    for past, count in ((0, min(PROMPT, context)), (far - 1, 1)):
        tokens, made = random.integers(vocabulary, size=(1, count)), {}
        for side, own in zip((original, canonical), calls, strict=True):
            given = side.settings_for(past, count) | {side.tokens: tokens.astype(numpy_type(side.tokens))}
            own.append({x: _widened(array) for x, array in given.items()})
        for number, (theirs, ours) in enumerate(pasts.items()):
            if (kind := (number % 2, shape := past_shape(ours, past))) not in made:  # layers share them, for memory
                array = random.standard_normal(shape, np.float32)
                made[kind] = _mark_edges(array, windows) if number % 2 else array * np.float32(0.5)
            calls[0][-1][theirs] = calls[1][-1][ours] = made[kind]
    stages = [_split(side.nodes) for side in (original, canonical)]
    with display.bar("Comparing with ONNX Runtime", sum(map(len, stages))) as bar:
        expected = _run(stages[0], original.logits, calls[0], bar.update)
        actual = _run(stages[1], canonical.logits, calls[1], bar.update)
    if not all(np.isfinite(logits).all() for logits in expected):
        raise ModelError("The graph's logits are NaN or infinite in ONNX Runtime. Check its weights.")
    return float(np.max([_difference(*pair) for pair in zip(expected, actual, strict=True)]))


def _mark_edges(values: NDArray[np.float32], windows: Sequence[int]) -> NDArray[np.float32]:
    """One key among thousands would not show, so make the values large at the start and at each window's edge."""
    past = values.shape[2]
    for window in (*windows, past):
        values[:, :, max(past - window - 1, 0) : max(past - window + 1, 0)] *= np.clip(window / 8, 1, 1000)
    return values


def _difference(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    """An original may give only the last token's logits."""
    expected = expected.reshape(-1, expected.shape[-1])
    error = np.sqrt(np.mean(np.square(actual[0, -len(expected) :] - expected), axis=-1))
    return float(np.max(error / np.maximum(expected.std(axis=-1), 1e-6)))


def _split(nodes: Sequence[ir.Node]) -> list[list[ir.Node]]:
    stages: list[list[ir.Node]] = [[]]
    weights = 0
    for node in nodes:
        if not is_constant(node.outputs[0]):
            own = sum(tensor_of(initializer_of(x)).size for x in inputs_of(node) if is_constant(x))
            if weights and own > INLINE_BYTES and weights + own > STAGE_WEIGHTS:
                stages.append([])
                weights = 0
            stages[-1].append(node)
            weights += own
    return stages


def _run(
    stages: list[list[ir.Node]], result: ir.Value, states: list[Arrays], advance: Callable[[], object]
) -> list[NDArray[Any]]:
    last_read = {x: number for number, stage in enumerate(stages) for node in stage for x in inputs_of(node)}
    last_read[result] = len(stages)
    for number, stage in enumerate(stages):
        outputs = [x for node in stage for x in node.outputs if last_read.get(x, 0) > number]
        states = _run_stage(stage, outputs, states)
        states = [{x: array for x, array in state.items() if last_read.get(x, 0) > number} for state in states]
        advance()
    return [state[result] for state in states]


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.float32) if ir.DataType.from_numpy(array.dtype) in NARROW else array


def _compute_in_float32(nodes: Iterable[onnx.NodeProto]) -> None:
    """The noise of rounded activations would hide a misreading, or pass for one."""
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


def _run_stage(nodes: list[ir.Node], outputs: list[ir.Value], states: list[Arrays]) -> list[Arrays]:
    """Weights are fed as inputs, since a model in memory cannot pass 2 GB."""
    helper, read = onnx.helper, list(dict.fromkeys(x for node in nodes for x in inputs_of(node)))
    constants = {x: np.asarray(_widened(read_constant(x, {})), order="C") for x in read if is_constant(x)}
    fed = {x: array for x, array in constants.items() if array.nbytes > INLINE_BYTES and array.dtype.isbuiltin == 1}
    feeds = [{str(x.name): own[x] for x in read if x in own} for own in (fed | state for state in states)]
    protos = [ir.serde.serialize_node(node) for node in nodes]
    _compute_in_float32(protos)
    body = helper.make_graph(
        protos,
        "stage",
        [helper.make_tensor_value_info(x, helper.np_dtype_to_tensor_dtype(y.dtype), None) for x, y in feeds[0].items()],
        [helper.make_empty_tensor_value_info(str(x.name)) for x in outputs],
        [onnx.numpy_helper.from_array(array, x.name) for x, array in constants.items() if x not in fed],
    )
    assert nodes[0].graph is not None
    opsets = [helper.make_opsetid(*pair) for pair in nodes[0].graph.opset_imports.items()]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = hardware.usable_cpus(), 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        results = [session.run(None, own) for own in feeds]
    except Exception as error:  # its exceptions have no base of their own
        raise ModelError(
            f"ONNX Runtime cannot run the graph on a CPU ({str(error).splitlines()[0]}), so Precast cannot check its "
            "reading of it. Export it again for the CPU, with a past of any length."
        ) from error
    return [state | dict(zip(outputs, made, strict=True)) for state, made in zip(states, results, strict=True)]
