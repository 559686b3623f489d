"""The one place that hands nodes to ONNX Runtime."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

IR_VERSION = 12

InputType = tuple[np.dtype[Any], tuple[int, ...] | None]  # a shape of None is any shape


class StageError(RuntimeError):
    """A stage could not be run."""

    def __init__(self, reason: str, runner: str = "ONNX Runtime") -> None:
        super().__init__(f"{runner} cannot run the graph ({reason})")
        self.reason = reason


class Session:
    """Some nodes of a graph, ready to run on a CPU. Weights are inputs, since a model in memory cannot pass 2 GB."""

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Mapping[str, InputType],
        outputs: Sequence[str],
        opsets: Mapping[str, int],
        threads: int,
        *,
        initializers: Sequence[onnx.TensorProto] = (),
        functions: Sequence[onnx.FunctionProto] = (),
        optimize: bool = True,
    ) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (dtype, shape) in inputs.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        model = helper.make_model(
            helper.make_graph(nodes, "stage", declared, results, initializers),
            opset_imports=[helper.make_opsetid(domain, version) for domain, version in opsets.items()],
            ir_version=IR_VERSION,
            functions=functions,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # only what is fatal
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # an output would keep a whole arena alive
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # NumPy needs the cores between runs
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with _as_stage_error():
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Return the outputs, in the order that they were named."""
        with _as_stage_error():
            return list(self._session.run(None, dict(feeds)))


@contextmanager
def _as_stage_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions have no base of their own
        raise StageError(str(error).partition("\n")[0]) from error
