import os
import random

import families
import pytest

from precast.compiler.evaluate.sizes import weight_sizes
from precast.compiler.frontend.model import read_model
from precast.compiler.lower.program import read_program
from precast.compiler.plan.writer import describe_layout
from precast.compiler.progress import Progress
from precast.compiler.quantization.recipe import Recipe, apply_recipe
from precast.compiler.source.find import local_source
from precast.quantize.graph import find_weights
from precast.quantize.mixed_precision import CHOICES, tie_siblings
from precast.runtime.plan.manifest import ALIGNMENT
from precast.targets.layout.panels import PanelLayout

EACH_KIND = ("gpt2", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_next")


@pytest.mark.parametrize("family", families.FAMILIES if os.environ.get("PRECAST_LARGE_TESTS") else EACH_KIND)
def test_the_size_of_any_mix_is_known_before_it_is_built(family, tmp_path):
    model, layout = read_model(local_source(families.write_checkpoint(tmp_path, family), None)), PanelLayout()
    graph = model.copy_graph()
    sizes = weight_sizes(graph.graph, read_program(graph, model.max_context), layout)
    for choose in (random.Random(seed).choice for seed in range(3)):
        chosen = {}
        for names in tie_siblings(find_weights(graph.graph)):
            chosen |= dict.fromkeys(names, choose(CHOICES))
        recipe = Recipe({name: format for name, format in chosen.items() if format})
        with apply_recipe(model, mixed := model.copy_graph(), recipe, tmp_path, Progress(visible=False)):
            last = describe_layout(read_program(mixed, model.max_context), layout).weights[-1].tensors[-1]
        predicted = sizes.fixed + sum(sizes.by_weight[name][choice] for name, choice in chosen.items())
        assert 0 <= predicted - (last.offset + last.nbytes) < ALIGNMENT
