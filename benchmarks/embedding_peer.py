"""One peer of `embedding.py`, in its own environment: `embedding_peer.py NAME MODEL.onnx FOLDER THREADS`.

It prints its best batch size, and then embeds all the texts for each line that it reads, and prints the seconds.
Its texts are already tokens, and sorted by length.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

BATCH_SIZES = (1, 4, 16, 32)
TRIAL_RUNS = 4  # of the largest batch size, from along the sorted texts
CALIBRATION_TEXTS = 100  # the same number are compared with float32

Feeds = dict[str, np.ndarray]
Model = Callable[[Feeds], np.ndarray]


def pad(texts: list[list[int]]) -> Feeds:
    feeds = {x: np.zeros((len(texts), max(map(len, texts))), np.int64) for x in ("input_ids", "attention_mask")}
    for row, tokens in enumerate(texts):
        feeds["input_ids"][row, : len(tokens)] = tokens
        feeds["attention_mask"][row, : len(tokens)] = 1
    return {**feeds, "token_type_ids": np.zeros_like(feeds["input_ids"])}


def embed(model: Model, texts: list[list[int]], batch_size: int) -> np.ndarray:
    sums = []
    for start in range(0, len(texts), batch_size):
        feeds = pad(texts[start : start + batch_size])
        sums.append((feeds["attention_mask"][:, None].astype(np.float32) @ model(feeds))[:, 0])
    rows: np.ndarray = np.concatenate(sums)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def load_onnxruntime(source: str, folder: Path, threads: int, sample: list[list[int]]) -> Model:
    """Fuse attention, norms and GELU with its own optimizer, and then quantize dynamically."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    def load(path: Any) -> Model:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        return lambda feeds: session.run(None, feeds)[0]

    if not (quantized := folder / "onnxruntime-int8.onnx").exists():
        fused = optimize_model(source, "bert").model
        floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        # Without VNNI, its products saturate unless the weights keep to 7 bits. That costs no time.
        quantize_dynamic(
            fused, quantized, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8, extra_options=floats
        )
    np.save(folder / "float32.npy", embed(load(source), sample, 1))
    return load(quantized)


def load_openvino(source: str, folder: Path, threads: int, sample: list[list[int]]) -> Model:
    """Quantize weights and activations statically with NNCF, as sentence-transformers' export does."""
    import openvino

    core = openvino.Core()
    if not (quantized := folder / "openvino-int8.xml").exists():
        import nncf

        calibration = nncf.Dataset([pad([tokens]) for tokens in sample])
        model = nncf.quantize(core.read_model(source), calibration, model_type=nncf.ModelType.TRANSFORMER)
        openvino.save_model(model, quantized, compress_to_fp16=False)
    request = core.compile_model(quantized, "CPU", {"INFERENCE_NUM_THREADS": threads}).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def timed(model: Model, texts: list[list[int]], batch_size: int) -> tuple[float, float, np.ndarray]:
    started = time.perf_counter(), time.process_time()
    rows = embed(model, texts, batch_size)
    return time.perf_counter() - started[0], time.process_time() - started[1], rows


def main() -> None:
    name, source, folder, threads = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])
    texts = json.loads((folder / "tokens.json").read_text())
    load = {"onnxruntime": load_onnxruntime, "openvino": load_openvino}[name]
    model = load(source, folder, threads, texts[:CALIBRATION_TEXTS])
    order = np.argsort([-len(tokens) for tokens in texts], kind="stable")
    texts = [texts[i] for i in order]
    starts = [(2 * run + 1) * len(texts) // (2 * TRIAL_RUNS) for run in range(TRIAL_RUNS)]
    trial = [tokens for start in starts for tokens in texts[start : start + max(BATCH_SIZES)]]
    embed(model, trial, max(BATCH_SIZES))
    batch_size = min(BATCH_SIZES, key=lambda size: timed(model, trial, size)[1])
    print("\n=", batch_size, flush=True)
    for _ in sys.stdin:
        seconds, cpu_seconds, rows = timed(model, texts, batch_size)
        np.save(folder / f"{name}.npy", rows[np.argsort(order)])
        print("\n=", seconds, cpu_seconds, flush=True)


if __name__ == "__main__":
    main()
