"""Measure plans' perplexity on one text. It needs no reference, so the plans may be of different weights."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from precast.compiler.evaluate.quality import MAX_NLL
from precast.compiler.evaluate.texts import Text
from precast.compiler.progress import Progress
from precast.quantize.divergence import SLAB_ROWS, log_softmax
from precast.runtime import Engine
from precast.runtime.errors import OptionError
from precast.runtime.plan.folder import Plan
from precast.runtime.text.tokenizer import Tokenizer


def perplexities(paths: Sequence[Path], text: Text, progress: Progress) -> list[float]:
    """Return each plan's perplexity on the same tokens, cut to the shortest context. It is NaN if its logits are."""
    plans = [Plan(path) for path in paths]
    for plan in plans:
        plan.require_task("generate")
    context = min(plan.manifest.max_context for plan in plans)
    sequences, *others = (text.sequences(Tokenizer(x.tokenizer_files()), context, x.manifest.vocab_size) for x in plans)
    if any(own != sequences for own in others):
        raise OptionError(
            f"The plans split {text.name} into different tokens, so their perplexities cannot be compared. "
            "Leave out --text.",
            field="text",
        )
    return [_perplexity(path, sequences, progress) for path in paths]


def _perplexity(path: Path, sequences: list[list[int]], progress: Progress) -> float:
    nlls: list[float] = []
    with Engine(path, kv_cache_tokens=max(map(len, sequences)), prefix_cache=False) as engine:
        for tokens in progress.track(f"Measuring {path}", sequences):
            logits = engine.logits(tokens[:-1])
            for row in range(0, len(logits), SLAB_ROWS):
                log_p = log_softmax(logits[row : row + SLAB_ROWS])
                nlls += (-log_p[np.arange(len(log_p)), tokens[row + 1 :][: len(log_p)]]).tolist()
    return float(np.exp(np.minimum(np.mean(nlls), MAX_NLL)))
