"""Build and measure the throwaway plans that calibration and `--quant auto` learn from."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from precast.compiler.evaluate.evaluator import Evaluator
from precast.compiler.evaluate.limits import require_room, weights_mib
from precast.compiler.evaluate.sizes import weight_sizes
from precast.compiler.frontend.model import Model
from precast.compiler.lower.program import read_program
from precast.compiler.lower.regroup import regroup_weights
from precast.compiler.options import CompileOptions
from precast.compiler.progress import Progress
from precast.compiler.quantization.recipe import Recipe
from precast.quantize.formats import NEAR_LOSSLESS
from precast.quantize.mixed_precision import WeightSizes
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.report import Quality
from precast.targets.ops import MatrixOperand
from precast.targets.registry import find_targets


@dataclass(frozen=True)
class TrialPlans:
    """The `Trials` of one build. `compile_into` is the pipeline's own, so a trial is the plan that it stands for."""

    model: Model
    options: CompileOptions
    compile_into: Callable[[Path, Recipe, CompileOptions, Progress], None]
    evaluator: Evaluator | None
    scratch: Path
    progress: Progress

    def dimensions(self) -> tuple[int, int]:
        program = read_program(self.model.copy_graph(), self.model.max_context)
        return program.vocab_size, max(x.inputs for x in program.constants if isinstance(x, MatrixOperand))

    def weight_sizes(self) -> WeightSizes:
        graph = self.model.copy_graph()
        regroup_weights(graph)
        layout = find_targets(self.options.targets)[0].layout
        sizes = weight_sizes(graph.graph, read_program(graph, self.model.max_context), layout)
        require_room(sizes.least, self.options)
        return sizes

    @contextmanager
    def sampling_plan(self) -> Iterator[Path]:
        options = CompileOptions(model=self.options.model, quant=NEAR_LOSSLESS.name).for_model()
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            self.compile_into(Path(folder), Recipe(NEAR_LOSSLESS.name), options, Progress(visible=False))
            yield Path(folder)

    def kld(self, recipe: Recipe) -> float:
        assert self.evaluator, "a budget always comes with an evaluator"
        options = replace(self.options, dump_ir=None, calibration_text=None)  # the recipe has the text's tokens
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            self.compile_into(Path(folder), recipe, options, self.progress)
            quality = self.evaluator.measure(Path(folder))
            assert isinstance(quality, Quality), "only models that generate get a mix"
            kld = quality.kld
            self.progress.say(f"A mix of {weights_mib(Plan(folder)):.1f} MiB has KLD {kld:.3g}")
        return kld
