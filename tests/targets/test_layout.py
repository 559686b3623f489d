import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from single_kernels import random_weights

from precast.quantize.formats import FORMATS, ROTATED_FORMATS
from precast.quantize.rotation import rotate
from precast.targets.layout.panels import PanelLayout
from precast.targets.ops import MatrixOperand


@given(st.sampled_from(list(FORMATS.values())), st.integers(1, 100), st.integers(1, 600))
def test_unpacking_gives_back_every_bit(format, outputs, inputs):
    matrix, layout = MatrixOperand("w", format, outputs, inputs), PanelLayout()
    weights = random_weights(matrix, np.random.default_rng(inputs))
    packed = layout.pack(matrix, weights)
    assert [(x.shape, x.dtype.name) for x in packed] == [(x.shape, x.dtype) for x in layout.matrix_tensors(matrix)]
    for original, restored in zip(weights.arrays(), layout.unpack(matrix, packed).arrays(), strict=True):
        assert original.dtype == restored.dtype and np.array_equal(original, restored)


def test_a_rotated_weight_stands_for_its_integers_times_the_rotated_input():
    random = np.random.default_rng(0)
    for format in ROTATED_FORMATS:
        weight = random_weights(MatrixOperand("w", format, 40, 100), random)
        row = random.normal(size=100)
        rotated = rotate(np.pad(row, (0, 28)) * weight.smoothing()[0])
        assert np.allclose(weight.dequantize() @ row, weight.integers() @ rotated * weight.scales()[:, 0], atol=1e-4)
