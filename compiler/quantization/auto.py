"""`--quant auto`: try mixes of formats as real plans, so that the one kept is the one that was measured."""

import shutil
from pathlib import Path

from precast.compiler.evaluate.meter import Meter
from precast.compiler.evaluate.quality import Quality
from precast.compiler.plan.build import Build
from precast.compiler.quantization.calibration.text import probe_text
from precast.compiler.quantization.weights import measure_weights
from precast.quantize.mixed_precision import Formats, choose_mix

TRIALS, CALIBRATED_TRIALS = 5, 3  # each calibrated trial calibrates again


def write_smallest(build: Build, meter: Meter, max_kld: float, folder: Path) -> Quality:
    """Write the smallest plan found that meets the budget, or else the best one, into `folder`."""
    sensitivity = measure_weights(build.model, probe_text(build, folder.parent), build.display)
    tried: list[tuple[Formats, Quality]] = []
    trial = folder.with_name("trial")

    def score(formats: Formats) -> float:
        trial.mkdir()
        build.write(trial, {weight.name: format for weight, format in formats.items()})
        quality = meter.measure(trial)
        size = max(path.stat().st_size for path in trial.glob("weights/*")) / 2**20
        build.display.say(f"A mix of {size:.1f} MiB has KLD {quality.kld:.3g}")
        # The search narrows from both sides, so a mix that meets the budget is smaller than any before it that did.
        if quality.kld <= max_kld or all(quality.kld < other.kld for _, other in tried):
            shutil.rmtree(folder)
            trial.rename(folder)
        else:
            shutil.rmtree(trial)
        tried.append((formats, quality))
        return quality.kld

    chosen = choose_mix(sensitivity, max_kld, score, CALIBRATED_TRIALS if build.calibration else TRIALS)
    return next(quality for formats, quality in tried if formats == chosen)
