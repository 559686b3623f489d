import pytest

from precast.compiler.options import CompileOptions
from precast.runtime.errors import OptionError
from precast.runtime.plan.folder import Plan


@pytest.mark.parametrize(
    ("quant", "targets", "expected"),
    [
        (None, ("cpu-avx2", "cpu-avx512vnni"), "k16v8"),
        ("none", ("cpu-avx2",), "fp16"),
        ("int4", ("cpu-avx2", "cpu-arm64"), "fp16"),
        ("int4", ("cpu-avx2", "cuda-sm90"), "fp16"),
    ],
)
def test_the_default_cache_follows_the_weights_and_the_targets(quant, targets, expected):
    assert CompileOptions(model="m", quant=quant, targets=targets).for_model().kv_dtype == expected


def test_a_gpu_never_gets_a_k16v8_cache(tiny_plan):
    assert CompileOptions(model="m", targets=("rocm-gfx942",)).for_plan(Plan(tiny_plan())).kv_dtype == "fp16"
    with pytest.raises(OptionError, match="k16v8 is for CPUs, and cuda-sm90 is a GPU"):
        CompileOptions(model="m", targets=("cuda-sm90",), kv_dtype="k16v8").for_model()
