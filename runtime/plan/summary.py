"""Gather the facts about a plan that people ask for."""

import math
import os
from collections import Counter
from typing import Any

import msgspec

from precast.runtime.plan.folder import Plan
from precast.runtime.plan.memory_needs import memory_needs


def summarize(plan: Plan | str | os.PathLike[str], context: int | None = None, sequences: int = 1) -> dict[str, Any]:
    """Return what `precast inspect --json` prints. It loads no code."""
    plan = plan if isinstance(plan, Plan) else Plan(plan)
    manifest = plan.manifest
    layout = manifest.layouts[manifest.targets[0].layout]
    matrices = [weight for weight in layout.weights if weight.packed]
    formats: Counter[str] = Counter()
    for matrix in matrices:
        formats[matrix.format] += math.prod(matrix.shape)
    matrix_bytes = sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors)
    target = next((x for x in manifest.targets if not x.needs.unmet()), manifest.targets[0])
    return {
        "path": str(plan.path),
        "name": plan.name,
        "source": plan.report.source,
        "format": manifest.format,
        "task": manifest.task,
        "pooling": msgspec.to_builtins(manifest.pooling),
        "output_size": manifest.output_size,
        "options": manifest.options,
        "toolchain": manifest.toolchain,
        "parameters": formats.total(),
        "formats": dict(formats.most_common()),
        "tensors": {x.initializers[0].removesuffix(".codes"): x.format for x in matrices if x.initializers},
        "weight_bytes": manifest.files[layout.file].size,
        "bits_per_weight": 8 * matrix_bytes / formats.total(),
        "layers": manifest.num_layers or len(manifest.state),
        "vocabulary": manifest.vocab_size,
        "max_context": manifest.max_context,
        "kv_bytes_per_token": layout.page_bytes // manifest.page_size,
        "memory": msgspec.to_builtins(memory_needs(manifest, target, context, sequences)),
        "targets": [
            {"name": target.name, "needs": msgspec.to_builtins(target.needs), "unmet": target.needs.unmet()}
            for target in manifest.targets
        ],
        "quality": msgspec.to_builtins(plan.report.loss),
        "notes": list(plan.report.notes),
    }
