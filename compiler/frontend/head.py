"""Finish the graph of a model that does not generate, as its sentence-transformers files and its config say."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.checkpoint.checkpoint import Checkpoint, read_safetensors
from precast.compiler.graph.context import ContextLimits
from precast.compiler.graph.pooling import (
    HIDDEN_STATES,
    TASK_KEY,
    append_node,
    append_pooling,
    forget_past,
    record_task,
    set_result,
)
from precast.compiler.source.folder import ModelFolder
from precast.compiler.source.sentence_transformers import Dense, Modules, activation_name, read_modules
from precast.quantize.pooling import EMBEDDING, LOGITS, find_pooling
from precast.runtime.errors import ModelError
from precast.runtime.plan.tasks import Activation, Pooling, Task

LONGEST_DEFAULT = 8192  # of a text that must fit one step; --max-context can ask for more
LEAST_LENGTH = 1e-12  # that a row is divided by
OPERATORS = {"Tanh": "Tanh", "ReLU": "Relu", "GELU": "Gelu", "Sigmoid": "Sigmoid", "Identity": "Identity"}


def add_head(model: ir.Model, folder: ModelFolder, note: Callable[[str], object]) -> ir.Model:
    """Pool a graph that ends in hidden states, and record the task of any that pools. Others are left as they are."""
    graph = model.graph
    is_bare = graph.outputs[0].name == HIDDEN_STATES
    if TASK_KEY in model.metadata_props or not (is_bare or find_pooling(graph)):
        return model
    modules = read_modules(folder)
    if is_bare:
        _append_modules(model, modules, folder, note)
    config, tokenizer = (folder.read_json(x) if folder.has(x) else {} for x in ("config.json", "tokenizer_config.json"))
    found = find_pooling(graph)
    assert found
    pooling = Pooling(
        found.mode,
        prompts=modules.prompts,
        default_prompt=modules.default_prompt,
        lowercase=modules.lowercase,
        truncation_side="left" if tokenizer.get("truncation_side") == "left" else "right",
    )
    task: Task = "embed"
    if graph.outputs[0].name == LOGITS:
        labels = _labels(config, _size(graph))
        task = "rerank" if len(labels) == 1 else "classify"
        pooling = msgspec.structs.replace(pooling, labels=labels, activation=_activation(config, modules, len(labels)))
    record_task(model, task, pooling)
    _limit_length(model, modules.max_length or tokenizer.get("model_max_length"))
    return model


def _size(graph: ir.Graph) -> int:
    assert graph.outputs[0].shape is not None
    return int(str(graph.outputs[0].shape[-1]))


def _append_modules(model: ir.Model, modules: Modules, folder: ModelFolder, note: Callable[[str], object]) -> None:
    graph = model.graph
    if not modules.pooling:
        note(
            "No modules.json gives a pooling, so embeddings are the mean of the tokens and are not normalized, as in "
            "sentence-transformers. If the model was trained otherwise, copy its modules.json and 1_Pooling beside it."
        )
    if (mode := modules.pooling or "mean") != "lasttoken":
        forget_past(graph, mode)
    size = _size(graph)
    x = append_pooling(graph, graph.outputs[0], mode)
    for number, layer in enumerate(modules.layers):
        if isinstance(layer, Dense):
            x = _append_dense(graph, f"head.{number}", x, size, layer, folder)
            size = layer.out_features
        else:
            scale = np.full(size, size**-0.5, np.float32)
            x = append_node(graph, f"head.{number}", "RMSNormalization", x, scale, epsilon=LEAST_LENGTH**2 / size)
    if modules.dimensions and modules.dimensions < size:
        size = modules.dimensions
        x = append_node(graph, "head.truncated", "Slice", x, *(np.array([own]) for own in (0, size, -1)))
    set_result(model, x, LOGITS if modules.is_cross_encoder else EMBEDDING, size)


def _append_dense(graph: ir.Graph, name: str, x: ir.Value, size: int, dense: Dense, folder: ModelFolder) -> ir.Value:
    if dense.in_features != size:
        raise ModelError(f"{dense.path} takes {dense.in_features} features and is given {size}. Check its config.json.")
    if not folder.has(file := f"{dense.path}/model.safetensors"):
        raise ModelError(
            f"{folder.path} has no {file}, and Precast never opens pickled weights. If you trust them, write "
            "safetensors with SentenceTransformer(MODEL).save(FOLDER), and compile FOLDER."
        )
    weights = Checkpoint(folder.path / dense.path, read_safetensors(folder.file(file)), lambda _: None)
    matrix = weights.take("linear.weight", (dense.out_features, size)).read()
    x = append_node(graph, name, "MatMul", x, np.ascontiguousarray(matrix.T, np.float32))
    if dense.bias:
        bias = weights.take("linear.bias", (dense.out_features,)).read()
        x = append_node(graph, f"{name}.biased", "Add", x, bias.astype(np.float32))
    weights.require_all_used()
    return append_node(graph, f"{name}.act", OPERATORS[activation_name(dense.activation_function, dense.path)], x)


def _labels(config: dict[str, Any], count: int) -> tuple[str, ...]:
    named = config["id2label"] if isinstance(config.get("id2label"), dict) else {}
    return tuple(str(named.get(str(number), f"LABEL_{number}")) for number in range(count))


def _activation(config: dict[str, Any], modules: Modules, num_labels: int) -> Activation:
    """Return what a cross-encoder's files name, or else what transformers' pipeline would apply."""
    section = config["sentence_transformers"] if isinstance(config.get("sentence_transformers"), dict) else {}
    named = modules.activation or section.get("activation_fn") or config.get("sbert_ce_default_activation_function")
    if named:
        is_sigmoid = activation_name(str(named), "the cross-encoder's config", ("Identity", "Sigmoid")) == "Sigmoid"
        return "sigmoid" if is_sigmoid else "identity"
    if config.get("problem_type") == "regression":
        return "identity"
    return "sigmoid" if num_labels == 1 or config.get("problem_type") == "multi_label_classification" else "softmax"


def _limit_length(model: ir.Model, stated: object) -> None:
    """Make the length that the model was trained to use its default. Its positions may go further."""
    if limits := ContextLimits.from_metadata(model.metadata_props):
        default = min(limits.default, stated) if isinstance(stated, int) and stated > 1 else limits.default
        has_past = len(model.graph.outputs) > 1
        replace(limits, default=default if has_past else min(default, LONGEST_DEFAULT)).record(model)
