"""Changes that a user might make to an exported graph."""

import shutil

import numpy as np
import onnx
from onnx import helper, numpy_helper

from precast.compiler.lower import generic


class Editor:
    def __init__(self, source, folder):
        self.path = shutil.copytree(source, folder) / "model.onnx"
        self.model = onnx.load(self.path)
        self.graph = self.model.graph

    def node(self, name):
        return next(node for node in self.graph.node if node.name == name)

    def set(self, name, **attributes):
        node = self.node(name)
        kept = [attribute for attribute in node.attribute if attribute.name not in attributes]
        node.ClearField("attribute")
        node.attribute.extend([*kept, *(helper.make_attribute(key, value) for key, value in attributes.items())])

    def rewire(self, name, number, make):
        """Replace one input of a node with `make(op, that input)`, where `op(type, *inputs)` adds a node."""
        node = self.node(name)
        before = list(self.graph.node).index(node)
        added = []

        def op(op_type, *inputs, outputs=1, **attributes):
            names = [f"{name}.edit{number}.{len(added)}.{i}" for i in range(outputs)]
            added.append(helper.make_node(op_type, map(self._value, inputs), names, name=names[0], **attributes))
            return names[0] if outputs == 1 else names

        node.input[number] = make(op, node.input[number])
        for new in reversed(added):
            self.graph.node.insert(before, new)

    def forget_names(self):
        names = {x.name: x.name for x in (*self.graph.input, *self.graph.output)} | {"": ""}
        for tensor in self.graph.initializer:
            tensor.name = names.setdefault(tensor.name, f"t{len(names)}")
        for node in self.graph.node:
            node.name = ""
            for values in (node.input, node.output):
                values[:] = [names.setdefault(name, f"t{len(names)}") for name in values]

    def _value(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.graph.initializer.append(numpy_helper.from_array(array, f"constant{len(self.graph.initializer)}"))
        return self.graph.initializer[-1].name

    def save(self):
        onnx.save(self.model, self.path)
        return self.path


def change_attributes(edit):
    edit.set("model.layers.0.self_attn", scale=0.5, softcap=3.0)
    edit.set("model.layers.1.self_attn", left_window_size=37)
    edit.set("model.layers.0.self_attn.q_rope", interleaved=1)
    edit.set("model.layers.1.input_layernorm", epsilon=2.0)


def change_operators_and_wiring(edit):
    edit.node("model.layers.0.mlp.act.sigmoid").op_type = "Tanh"
    edit.node("model.layers.1.attended").op_type = "Sub"
    edit.node("model.layers.1.mlp.up_proj").input[0] = "model.layers.0.post_attention_layernorm"
    edit.rewire("model.layers.0.self_attn.v_proj", 1, lambda op, weight: op("Mul", weight, 1.5))
    edit.rewire("model.layers.1.self_attn", 0, lambda op, x: op("Neg", op("Relu", x)))
    edit.rewire("model.layers.1.self_attn.o_proj", 0, lambda op, x: op("Div", x, np.linspace(1, 2, 72)))
    places = np.random.default_rng(0).normal(0, 0.1, (1024, 72))
    edit.rewire("model.layers.0.attended", 0, lambda op, x: op("Add", x, op("Gather", places, "position_ids")))


def normalize_each_head(edit):
    def per_head(op, x):
        normed = op("RMSNormalization", op("Reshape", x, [0, 0, -1, 12]), np.linspace(0.5, 2, 12))
        return op("Reshape", normed, [0, 0, -1])

    edit.rewire("model.layers.0.self_attn.k_rope", 0, per_head)


def add_every_untuned_operator(edit):
    def many(op, x):
        positive = op("Add", op("Abs", x), 0.5)
        first, second = op("Split", x, axis=-1, num_outputs=2, outputs=2)
        terms = [
            *(op(name, x) for name in ("Cos", "Sin", "Erf", "Gelu", "Softplus", "Softsign", "Softmax", "LogSoftmax")),
            *(op(name, positive) for name in ("Log", "Sqrt", "Reciprocal")),
            *(op(name, op("Div", positive, 1000.0)) for name in ("Ceil", "Floor", "Sign", "Exp")),
            op("Gather", x, np.arange(72) * 5 % 72, axis=2),
            op("Elu", x, alpha=0.5),
            op("LeakyRelu", x, alpha=0.2),
            op("Pow", positive, 0.3),
            op("Clip", x, "", 0.25),
            op("LayerNormalization", x, np.linspace(1, 2, 72), np.linspace(-1, 1, 72)),
            op("LayerNormalization", x, positive),
            op("Concat", second, first, axis=2),
            op("Concat", op("Slice", x, [1], [1000], [-1], [2]), first, axis=-1),
            *(op(name, x, op("ReduceMean", x, [-1])) for name in ("Sub", "Mul", "Max", "Min")),
            op("Div", x, op("Add", op("ReduceSum", positive, [2]), op("ReduceMax", positive, [-1]))),
        ]
        return op("Mul", op("Sum", *terms), 0.2)

    edit.rewire("model.layers.1.mlp.gate_proj", 0, many)
    edit.node("lm_head").output[0] = "scores"
    edit.graph.node.append(helper.make_node("LogSoftmax", ["scores"], ["logits"]))
    assert {node.op_type for node in edit.graph.node} >= set(generic.OPERATORS)


ALL = [change_attributes, change_operators_and_wiring, normalize_each_head, add_every_untuned_operator]
