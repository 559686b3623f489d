"""Tiny files from real exporters, which `references/make_exported.py` makes."""

import json
import lzma
from pathlib import Path

import numpy as np
import onnx
import oracles  # noqa: F401  (turns ONNX Runtime's telemetry off)
import tiny

FOLDER = Path(__file__).parents[1] / "references/exported"
REFUSED = ("optimum-encoder", "optimum-no-cache")
DECODERS = sorted({path.name.removesuffix(".onnx.xz") for path in FOLDER.iterdir()}.difference(REFUSED))
CONTEXT = 256


def unpack(name, folder, edit=None):
    """The path of the file, with its weights in external data and its tokenizer and config beside it."""
    model = onnx.load_from_string(lzma.decompress((FOLDER / f"{name}.onnx.xz").read_bytes()))
    if edit:
        edit(model.graph)
    folder.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))
    for file, content in tiny.tokenizer_files().items():
        (folder / file).write_bytes(content)
    return folder / "model.onnx"


def original_logits(path, tokens):
    """From ONNX Runtime on the whole file, with float activations. A pruned head gives only the last row."""
    import onnxruntime

    model, capacity = onnx.load(path), 0
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
        if attribute.name == "sliding_window_cache" and attribute.i:
            capacity = len(tokens)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    given = {"input_ids": [tokens], "position_ids": [list(range(len(tokens)))], "attention_mask": [[1] * len(tokens)]}

    # The builder leaves the head size open, and its rope tables have half as many columns.
    head_size = next((2 * tensor.dims[1] for tensor in model.graph.initializer if tensor.name == "cos_cache"), None)

    def empty_past(x):
        size = x.shape[3] if isinstance(x.shape[3], int) else head_size
        return np.zeros((1, x.shape[1], capacity, size), np.float16 if "16" in x.type else np.float32)

    feeds = {x.name: given.get(x.name) or empty_past(x) for x in session.get_inputs()}
    return session.run(["logits"], feeds)[0][0].astype(np.float32)
