"""A plan that is loaded in this process: what `Engine`, the server and the commands share."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from precast.runtime.engine_client import EngineClient, EngineOptions
from precast.runtime.plan.folder import Plan
from precast.runtime.system import hardware
from precast.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from precast.runtime.core.loop import StepLoop
    from precast.runtime.executor.pipeline import Upstream
    from precast.runtime.executor.sharing import SharedCores
    from precast.runtime.loading import Loadable


class EngineCore(EngineClient):
    """Loads a plan here, or only the layers that an `upstream` leaves, which it then owns.

    One of several in a process takes turns on their `cores`, and keeps its cache within `cache_bytes`.
    """

    loop: "StepLoop"

    def __init__(
        self,
        plan: Plan | str | os.PathLike[str],
        options: EngineOptions,
        *,
        cores: "SharedCores | None" = None,
        cache_bytes: int | None = None,
        upstream: "Upstream | None" = None,
    ) -> None:
        self.threads = options.threads or hardware.usable_cpus()
        self._cores = cores
        self._cache_bytes = cache_bytes
        self._upstream = upstream
        super().__init__(plan, options)
        self._cache_tokens = self.loop.executor.cache_size.pages * self.plan.manifest.page_size

    @property
    def cache_tokens(self) -> int:
        return self._cache_tokens

    @property
    def target_names(self) -> str:
        """The target, for display, or each of several with its number of layers."""
        return " + ".join(map(str, [*(self._upstream.parts if self._upstream else ()), *self.parts]))

    def describe(self) -> str:
        cache = f", {self.cache_tokens} tokens of KV cache" if self.plan.manifest.state else ""
        return f"{self.target_names}, {self.threads} threads{cache}"

    def _start_loop(self, tokenizer: Callable[[], Tokenizer]) -> "StepLoop":
        options = self.options
        target = self.plan.choose_target(options.device)
        from precast.runtime.executor.placement import Part, place_layers
        from precast.runtime.executor.sample import load_sample_kernel
        from precast.runtime.loading import start_loop

        draft = None if options.draft is None else self._open_draft(Plan.of(options.draft), tokenizer())
        if self._upstream:
            self.parts = [Part(target, self._upstream.layers_left)]
        else:
            draft_on_gpu = draft[0] if draft and draft[1].needs.gpu else None
            self.parts = place_layers(
                self.plan, target, options.gpu_layers, cache_tokens=options.kv_cache_tokens, draft=draft_on_gpu
            )
        self.target = self.parts[0].target
        with ExitStack() as on_failure:
            loop = start_loop(
                self.plan,
                self.parts,
                draft,
                threads=self.threads,
                cache_tokens=options.kv_cache_tokens,
                prefix_cache=options.prefix_cache,
                ngram=options.speculate == "ngram",
                cores=self._cores,
                cache_bytes=self._cache_bytes,
                adapters=list(self.adapters.values()),
                upstream=self._upstream,
            )
            on_failure.callback(loop.close)
            self.sample_kernel = load_sample_kernel(self.plan, self.parts[-1].target)
            on_failure.pop_all()
        return loop

    def _open_draft(self, draft: Plan, tokenizer: Tokenizer) -> "Loadable":
        from precast.runtime.speculation.draft import require_same_tokens

        draft.require_task("generate")
        require_same_tokens(draft, self.plan, tokenizer)
        return draft, draft.choose_target(self.options.device)
