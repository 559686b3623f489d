from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from precast.quantize.formats import FORMATS, QuantizeError
from precast.quantize.rtn import quantize_rtn
from precast.quantize.smoothing import round_smoothing

SHARES = {"int8": 0.01, "fp8": 0.05, "int6": 0.035, "int5": 0.055, "int4": 0.12, "int3": 0.22}


def rounded(matrix, format, threads=2, segments=1):
    smoothing = round_smoothing(np.zeros((segments, matrix.shape[1] // segments)))
    with ThreadPoolExecutor(threads) as workers:
        return quantize_rtn(matrix, FORMATS[format], smoothing if FORMATS[format].is_rotated else None, workers)


@given(st.integers(1, 70), st.integers(1, 200), st.sampled_from([1e-3, 1, 3000]), st.sampled_from([0, 3, -3]))
def test_the_error_is_small_at_any_shape_scale_and_offset(outputs, inputs, scale, offset):
    matrix = ((np.random.default_rng(inputs).normal(size=(outputs, inputs)) + offset) * scale).astype(np.float32)
    for format, share in SHARES.items():
        assert np.linalg.norm(rounded(matrix, format).dequantize() - matrix) <= share * np.linalg.norm(matrix)


def test_int4_beats_rounding_each_32_weights_to_their_range():
    groups = np.random.default_rng(0).standard_t(5, size=(4000, 32)).astype(np.float32)
    scales = np.ptp(groups, axis=1, keepdims=True) / 15
    zeros = np.rint(-groups.min(axis=1, keepdims=True) / scales)
    plain = ((np.rint(groups / scales) + zeros).clip(0, 15) - zeros) * scales
    errors = rounded(groups.reshape(-1, 1280), "int4").dequantize().reshape(groups.shape) - groups
    assert np.square(errors).sum() < 0.8 * np.square(plain - groups).sum()


def test_each_segment_is_quantized_as_if_it_were_alone():
    matrix = (np.random.default_rng(0).normal(size=(5, 3, 96)) * [[1], [1e-3], [50]]).astype(np.float32)
    whole = rounded(matrix.reshape(5, -1), "int4", segments=3)
    for i in range(3):
        assert np.array_equal(whole.take_segment(i, 3).dequantize(), rounded(matrix[:, i], "int4").dequantize())


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_zeros_stay_zeros_and_threads_change_nothing(format):
    matrix = np.random.default_rng(0).normal(size=(900, 400)).astype(np.float32)
    matrix[::2] = 0
    result = rounded(matrix, format).dequantize()
    assert not result[::2].any() and np.array_equal(result, rounded(matrix, format, threads=1).dequantize())


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e9])
def test_a_weight_that_no_scale_can_hold_is_refused(bad):
    with pytest.raises(QuantizeError):
        rounded(np.array([[1, bad]], np.float32), "int4")
