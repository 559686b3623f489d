import ast
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from precast.compiler.graph.weights import find_initializers, write_weight
from precast.compiler.options import QUANTS
from precast.quantize import formats
from precast.quantize.formats import (
    FORMAT_LABEL,
    FORMATS,
    INT4_G32,
    INT8_G32,
    UNPACKED,
    Packing,
    QuantizeError,
    find_format,
    format_of,
)
from precast.quantize.weight import Weight
from precast.runtime import ModelError
from precast.targets import ops
from precast.targets.layout.panels import PanelLayout
from precast.targets.registry import find_targets

ROOT = Path(__file__).parents[2]
QUANTIZED = [name for name, format in FORMATS.items() if format.is_quantized]
MAY_NAME_FORMATS = (
    "quantize/formats.py",
    "compiler/options.py",
    "cli/",
    "runtime/plan/migrate.py",  # says what the names meant in an earlier plan format
    "compiler/frontend/checkpoint/quantized/__init__.py",  # "fp8" is also a `quant_method` of transformers
    "compiler/frontend/checkpoint/quantized/nvfp4.py",  # reads only that format
    "targets/ops.py",  # "int4" is also a type of KV cache, here and in the next two
    "targets/layout/kv_pages.py",
    "runtime/bench/work.py",
)


def named_formats(source):
    """`int8` is also an element type of TIR and of the KV cache, so it counts only on a line about formats."""
    constants = {name for name, value in vars(formats).items() if getattr(value, "name", None) in QUANTIZED}
    constants -= {"NEAR_LOSSLESS"}
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and node.value in QUANTIZED:
            if node.value != "int8" or re.search(
                r"format(?!\.\w)|_rotated\(|format\.name|quant\b", lines[node.lineno - 1], re.IGNORECASE
            ):
                yield node.value
        elif isinstance(node, ast.ImportFrom) and node.module == formats.__name__:
            yield from constants.intersection(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and node.attr in constants and ast.unparse(node.value) == "formats":
            yield node.attr


def test_only_the_definition_and_the_options_name_a_format():
    paths = [
        path for folder in ("compiler", "quantize", "runtime", "targets") for path in (ROOT / folder).rglob("*.py")
    ]
    found = {str(path.relative_to(ROOT)): list(named_formats(path.read_text())) for path in paths}
    assert set(found["quantize/formats.py"]) == set(QUANTIZED)
    assert {name: x for name, x in found.items() if x and not name.startswith(MAY_NAME_FORMATS)} == {}


def test_the_options_offer_every_format_that_a_quantizer_writes():
    only_read = {"int4-g32", "int8-g32", "mxfp4", *(format.name for format in formats.FOREIGN_FORMATS)}
    assert set(QUANTS) == {*QUANTIZED, "none", "auto"} - only_read


def test_an_unknown_name_or_code_type_is_refused():
    with pytest.raises(QuantizeError, match="no weight format 'int2'"):
        find_format("int2")
    with pytest.raises(QuantizeError, match="FLOAT8E5M2"):
        format_of(ir.DataType.FLOAT8E5M2)


@pytest.mark.parametrize(
    "format",
    [
        UNPACKED,
        replace(INT8_G32, name="with-zeros", has_zeros=True),
        replace(INT8_G32, name="e5m2", code_type=ir.DataType.FLOAT8E5M2),
        replace(INT4_G32, name="e8m0-scales", scale_type=ir.DataType.FLOAT8E8M0),
        replace(INT4_G32, name="in-bytes", packing=Packing.BYTES),
    ],
    ids=lambda format: format.name,
)
def test_a_format_that_no_kernel_decodes_is_not_taken_for_another(format):
    matrix = ops.MatrixOperand("w", format, 32, 32)
    with pytest.raises(NotImplementedError, match=format.name):
        PanelLayout().matrix_tensors(matrix)
    with pytest.raises(NotImplementedError, match=format.name):
        find_targets(["cpu"])[0].kernel(ops.Linear((ops.Rows("y", 32),), ops.Rows("x", 32), (matrix,)), 1)


def test_the_graph_tells_apart_two_formats_with_one_code_type_and_refuses_an_unknown_one(monkeypatch):
    int3 = replace(INT4_G32, name="uint3", bits=3, levels=(0, 7))
    monkeypatch.setitem(FORMATS, "uint3", int3)
    weight = Weight.of(int3, np.full((2, 32), 7, np.uint8), np.ones((2, 1), np.float16), np.ones((2, 1), np.uint8))
    value = write_weight(ir.Graph([], [], nodes=[]), "w", weight, transposed=True)
    read = find_initializers(value, transposed=True).load()
    assert read.format == int3 and np.array_equal(read.dequantize(), np.full((2, 32), 6))
    monkeypatch.delitem(FORMATS, "uint3")
    with pytest.raises(ModelError, match="weight format 'uint3'"):
        find_initializers(value, transposed=True)
    del value.producer().metadata_props[FORMAT_LABEL]
    assert find_initializers(value, transposed=True).format == INT4_G32


def test_an_older_export_whose_groups_are_labelled_int4_keeps_its_values():
    weight = Weight.of(INT4_G32, np.full((2, 32), 7, np.uint8), np.ones((2, 1), np.float16), np.ones((2, 1), np.uint8))
    value = write_weight(ir.Graph([], [], nodes=[]), "w", weight, transposed=True)
    value.producer().metadata_props[FORMAT_LABEL] = "int4"
    read = find_initializers(value, transposed=True).load()
    assert read.format == INT4_G32 and np.array_equal(read.dequantize(), weight.dequantize())
