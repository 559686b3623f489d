"""What results are compared with: ONNX Runtime, and logits saved from transformers."""

import os
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL = {"distilgpt2": "distilbert/distilgpt2", "granite-moe": "ibm-granite/granite-3.1-1b-a400m-instruct"}


def saved(name):
    return np.load(Path(__file__).parents[1] / "references" / f"{name}.npz")


def empty_past(shape):
    """No keys or values, or a recurrent state of zeros."""
    return np.zeros([1, *(size if isinstance(size, int) else 0 for size in shape[1:])], np.float32)


def onnx_logits(path, tokens):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")  # keep activations in float
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    past = {x.name: empty_past(x.shape) for x in session.get_inputs()[2:]}
    return session.run(["logits"], {"input_ids": [tokens], "position_ids": [list(range(len(tokens)))], **past})[0][0]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def divergence(expected, actual):
    """KL divergence at each position."""
    p, q = log_softmax(expected), log_softmax(actual)
    return (np.exp(p) * (p - q)).sum(axis=-1)
