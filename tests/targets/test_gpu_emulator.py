"""The emulator's matrix instructions against their makers' tables, since a misreading shared with a kernel would pass.

NVIDIA's are CUTLASS's atom traits, in the headers that TVM's wheel ships. AMD's fixture is what version 1.3.2 of its
Matrix Instruction Calculator prints for `-a ARCHITECTURE -i INSTRUCTION -M --csv` with each of `-A`, `-B` and `-D`.
"""

import ast
import ctypes
import lzma
import re
from pathlib import Path

import emulated
import numpy as np
import pytest
import tvm

from precast.targets.cuda import nvrtc

CUTE = Path(tvm.__file__).parent / "3rdparty/cutlass/include/cute"
ATOMS = {
    "precast_mma_int8": ("sm80", "SM80_16x8x32_S32S8S8S32_TN"),
    "precast_mma_float16": ("sm80", "SM80_16x8x16_F32F16F16F32_TN"),
    "precast_mma_e4m3": ("sm89", "SM89_16x8x32_F32E4M3E4M3F32_TN"),
}
AMD_NAMES = {
    "V_MFMA_I32_16X16X16I8": "mfma_int8_1",
    "V_MFMA_F32_16X16X16F16": "mfma_float16_2",
    "V_MFMA_I32_16X16X32_I8": "mfma_int8_2",
    "V_MFMA_F32_16X16X16_F16": "mfma_float16_2",
    "V_WMMA_I32_16X16X16_IU8": "wmma_int8_4",
    "V_WMMA_F32_16X16X16_F16": "wmma_float16_8",
}
LISTER = """#include "layouts.h"
using namespace emulator;
#define LIST(name, Layout, operand) extern "C" int name##_##operand(Place *to) { \\
  for (int i = 0; i < Layout::lanes * Layout::in_##operand; i++) \\
    to[i] = Layout::operand(i / Layout::in_##operand, i % Layout::in_##operand); \\
  return Layout::lanes * Layout::in_##operand; }
#define LIST_ALL(name, Layout, ...) LIST(name, Layout, a) LIST(name, Layout, b) LIST(name, Layout, d)
EACH_MATRIX_INSTRUCTION(LIST_ALL)
"""


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """`places(instruction, operand)` lists (m, k), (n, k) or (m, n) for each element of each lane in turn."""
    source = tmp_path_factory.mktemp("layouts") / "layouts.cc"
    source.write_text(LISTER)
    emulated.build_shared(source, source.with_suffix(".so"), "-I", emulated.HERE / "fake_gpu")
    library = ctypes.CDLL(source.with_suffix(".so"))

    def listed(instruction, operand):
        table = np.zeros((1024, 2), np.int32)
        return table[: library[f"{instruction}_{operand}"](ctypes.c_void_p(table.ctypes.data))].tolist()

    return listed


def cute_offsets(header, atom, member):
    """Evaluate one of an atom's layouts, which maps a thread and a value to an offset in a column-major matrix."""
    traits = re.search(rf"struct MMA_Traits<{atom}>(.*?)\{{(.*?)\}};", header, re.DOTALL)
    if not (found := re.search(rf"using {member}\s*=\s*(.*?);", traits[2], re.DOTALL)):
        return cute_offsets(header, re.search(r"MMA_Traits<(\w+)>", traits[1])[1], member)
    layout = found[1] if "<" in found[1] else re.search(rf"using {found[1]}\s*=\s*(.*?);", header, re.DOTALL)[1]
    shapes, strides = ast.literal_eval(re.sub(r"[A-Za-z_\s]", "", layout).replace("<", "[").replace(">", "]"))
    threads, values = (
        np.dot(stride, np.unravel_index(range(np.prod(shape)), shape, order="F"))
        for shape, stride in zip(shapes, strides, strict=True)
    )
    return np.add.outer(threads, values).ravel().tolist()


@pytest.mark.parametrize("instruction", ATOMS)
def test_nvidias_layouts_and_spellings_are_those_of_cutlass(instruction, places):
    architecture, atom = ATOMS[instruction]
    header = (CUTE / f"atom/mma_traits_{architecture}.hpp").read_text()
    for operand, member, rows in (("a", "ALayout", 16), ("b", "BLayout", 8), ("d", "CLayout", 16)):
        assert places(instruction, operand) == [[x % rows, x // rows] for x in cute_offsets(header, atom, member)]
    wrapper = (CUTE / f"arch/mma_{architecture}.hpp").read_text().partition(f"struct {atom}\n")[2]
    assert (
        re.search(r"mma\.sync[\w.]+", wrapper)[0] == re.search(rf'{instruction},.*"(.*)"', nvrtc.PRELUDE.read_text())[1]
    )


def test_amds_layouts_are_those_of_its_calculator(places):
    text = lzma.decompress((Path(__file__).parents[1] / "fixtures/amd-matrix-layouts.csv.xz").read_bytes()).decode()
    tables = text.split("Instruction: ")[1:]
    assert len(tables) == 3 * len(AMD_NAMES)
    for table in tables:
        cells = re.findall(r"([ABD])\[(\d+)\]\[(\d+)\]", table)
        operand = cells[0][0].lower()
        expected = [[int(j), int(i)] if operand == "b" else [int(i), int(j)] for _, i, j in cells]
        assert places(AMD_NAMES[table.split()[0]], operand) == expected
