import fcntl
import functools
import os
from pathlib import Path

import emulated
import encoders
import families
import hypothesis
import pytest
import tiny
from chat_templates import TEMPLATES
from large import LARGE
from oracles import SMOL

from precast.compiler import compile_model, export_model
from precast.compiler.cache.entries import cache_folder

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(once):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRECAST_CACHE_DIR", str(once("cache", Path.mkdir)))
        yield


@pytest.fixture
def new_cache(tmp_path):
    """A cache of this test's own, empty but for single kernels' object files, which take seconds each to compile."""
    (shared := cache_folder() / "objects").mkdir(exist_ok=True)
    (folder := tmp_path / "cache").mkdir()
    (folder / "objects").symlink_to(shared)
    return folder


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` is a path that `make(path)` has filled, once for all test processes. Never change it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def made(name, make):
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (root / name).exists():
                make(root / name)
        return root / name

    return made


@pytest.fixture(scope="session")
def checkpoint(once):
    return once("tiny", tiny.write_checkpoint)


@pytest.fixture(scope="session")
def tiny_plan(once, checkpoint):
    build = functools.partial(compile_model, checkpoint, evaluate=False)
    return lambda quant="int4": once(f"tiny-{quant}", lambda path: build(path, quant=quant))


@pytest.fixture(scope="session")
def agent_plan(once):
    """The tiny model with a long context, and a template with tools and thoughts. See `scripted.py`."""

    def build(path):
        model = tiny.write_checkpoint(path.with_name("agent"), {"max_position_embeddings": 16384})
        (model / "chat_template.jinja").write_text(TEMPLATES["hermes"].replace("<|stop|>", "</s>"))
        compile_model(model, path, quant="int4", evaluate=False)

    return once("agent-plan", build)


HYBRIDS = {"gemma3_text": "none", "qwen3_5_text": "none", "granite_4_mamba_only": "int8"}
"""Each family's format. Other tests build the same matmuls."""


@pytest.fixture(params=HYBRIDS)
def hybrid_plan(request, once):
    """A plan with sliding windows or recurrent layers."""

    def build(path):
        model = families.write_checkpoint(path.with_name(f"{path.name}-model"), request.param)
        compile_model(model, path, quant="int4" if LARGE else HYBRIDS[request.param], kv_dtype="k16v8", evaluate=False)

    return once(f"hybrid-{request.param}", build)


@pytest.fixture(scope="session")
def encoder(once):
    return lambda name: once(f"encoder-{name}", lambda path: encoders.write_model(path, name))


@pytest.fixture(scope="session")
def encoder_plan(once, encoder):
    def plan(name, quant="none"):
        build = functools.partial(compile_model, encoder(name), quant=quant, evaluate=False)
        return once(f"encoder-{name}-{quant}", build)

    return plan


@pytest.fixture(scope="session")
def tiny_onnx(once, checkpoint):
    return lambda quant="none": once(f"onnx-{quant}", lambda path: export_model(checkpoint, path, quant=quant))


@pytest.fixture(scope="session")
def smol_onnx(once):
    return lambda quant: once(f"smol-onnx-{quant}", lambda path: export_model(SMOL, path, quant=quant)) / "model.onnx"


@pytest.fixture(scope="session")
def smol_plan(once, smol_onnx):
    """Built through the exported file, so that the same rounding serves the plan and ONNX Runtime."""
    build = functools.partial(compile_model, evaluate=False)
    return lambda quant: once(f"smol-{quant}", lambda path: build(smol_onnx(quant), path, quant=quant))


@pytest.fixture(scope="session")
def drivers(once):
    return once("drivers", emulated.build_drivers)


@pytest.fixture
def gpu_kernels(drivers, tmp_path):
    """`gpu_kernels(like, named_ops, **tiles)` builds kernels for the emulator, as that real target would."""
    return functools.partial(emulated.single_kernels, drivers, tmp_path)


@pytest.fixture(scope="session")
def emulated_int4(once, tiny_plan):
    return once(
        "emulated-int4",
        lambda folder: emulated.compile_plan(tiny_plan("int4"), folder, every_tile=True, self_test=True),
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if "smol_onnx" in item.fixturenames:
            item.add_marker("real_model")
