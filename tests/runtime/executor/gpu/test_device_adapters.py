"""Adapters in the emulator, against the same plan on the CPU."""

import platform

import adapters
import emulated
import gpu_steps
import numpy as np
import pytest
import tiny

from precast.runtime import Engine

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is written for x86-64")

NAMES = [None, "plain", "high_ranks", "rslora", "plain"]  # rslora has nothing in the first layer
PROMPTS = [tiny.TOKENS[start : start + length] for start, length in enumerate([3, 9, 1, 5, 2])]


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("gpu_layers", [None, 1])
def test_a_mixed_batch_gets_each_rows_adapter_in_graphs_and_across_a_split(
    gpu_layers, drivers, emulated_int4, tmp_path
):
    lora = {name: adapters.write_adapter(tmp_path / name, name) for name in set(NAMES[1:])}
    replies, graphs = emulated.on_fake_gpu(
        drivers, "sm_90", gpu_steps.adapted_batch, emulated_int4, lora, NAMES, PROMPTS, gpu_layers
    )
    assert graphs == [(1, False), (8, True), (32, True)]  # the base alone at the end; decoding; the prompts
    with Engine(emulated_int4, target="cpu", lora=lora) as engine:
        for name, (tokens, logits) in zip(NAMES, replies, strict=True):
            errors = {other: distance(logits, engine.logits(tokens, lora=other)) for other in (None, *lora)}
            assert errors.pop(name) < min(0.08, min(errors.values()) / 2)


def test_a_wrong_kernel_for_adapters_fails_the_self_test(drivers, emulated_int4, tmp_path):
    lora = {"plain": adapters.write_adapter(tmp_path, "plain")}
    assert "the kernel adapt" in emulated.on_fake_gpu(drivers, "sm_90", gpu_steps.misread_adapters, emulated_int4, lora)
