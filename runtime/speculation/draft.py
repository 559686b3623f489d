"""A smaller model, which drafts tokens for the larger one to verify."""

from collections.abc import Mapping

import numpy as np

from precast.runtime.core.request import Chunk, Request
from precast.runtime.core.scheduler import Scheduler
from precast.runtime.errors import OptionError
from precast.runtime.executor.interface import Executor, Row
from precast.runtime.plan.folder import TOKENIZER, Plan
from precast.runtime.plan.manifest import Manifest
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.sampling.logits import Logits
from precast.runtime.speculation.draft_slots import DraftSlots
from precast.runtime.text.tokenizer import Tokenizer


def require_same_tokens(draft: Plan, plan: Plan, tokenizer: Tokenizer) -> None:
    """Raise unless token ids mean the same to both plans. Control tokens and the embedding's padding may differ."""
    definition = f"{TOKENIZER}/tokenizer.json"
    if draft.manifest.files[definition] == plan.manifest.files[definition]:
        return
    own = Tokenizer(draft.tokenizer_files())
    count = tokenizer.num_ordinary_tokens
    if own.num_ordinary_tokens != count:
        difference = f"{own.num_ordinary_tokens:,} tokens against {count:,}"
    else:
        ordinary = (i for i in range(count) if not (own.is_silent(i) or tokenizer.is_silent(i)))
        if (token := next((i for i in ordinary if own.token_bytes(i) != tokenizer.token_bytes(i)), None)) is None:
            return
        difference = f"token {token} is {own.token_label(token)!r} against {tokenizer.token_label(token)!r}"
    raise OptionError(
        f"The draft {draft.path} has another vocabulary than {plan.path}: {difference}. "
        "Use a smaller model of the same family, or --speculate ngram.",
        field="draft",
    )


class DraftModel:
    """Runs a smaller plan to draft tokens.

    It has as many pages as the model and uses the page tables of the model's scheduler, so it needs none of its own.
    It computes a request's tokens only once it is asked to draft for it, so an idle draft model costs no time.
    Recurrent layers have slots of their own and no snapshots, so such a model skips no cached prefix.
    """

    def __init__(
        self,
        executor: Executor,
        manifest: Manifest,
        limits: StepLimits,
        scheduler: Scheduler,
        *,
        model_vocab_size: int,
        relative_size: float,
    ) -> None:
        """`relative_size` is the draft's weights over the model's."""
        self.executor = executor
        self.relative_size = relative_size
        self._manifest = manifest
        self._limits = limits
        self._scheduler = scheduler
        self._model_vocab_size = model_vocab_size
        self._page_size = manifest.page_size
        self._keys: dict[int, bytes] = {}  # of the full pages that it has computed
        self.slots = DraftSlots(executor.cache_size.slots) if executor.cache_size.slots else None

    def backlog(self, request: Request) -> int:
        """Return the tokens to compute before it can draft, once any prefix that its pages still hold is skipped."""
        if self.slots:
            return len(request.tokens) - request.num_draft_computed_tokens
        pages = self._scheduler.cache.page_table(request, len(request.tokens))
        for number in range(request.num_draft_computed_tokens // self._page_size, len(request.page_keys)):
            if self._keys.get(pages[number]) != request.page_keys[number]:
                break
            request.num_draft_computed_tokens = (number + 1) * self._page_size
        return len(request.tokens) - request.num_draft_computed_tokens

    def run(self, drafts: Mapping[Request, list[int]]) -> tuple[dict[Request, Logits | int], int]:
        """Return the rows that follow these draft tokens, as far as one step gets, and how many tokens it computed."""
        chunks = []
        slots = []
        budget = self._limits.max_tokens
        nearest = sorted(drafts, key=lambda request: len(request.tokens) - request.num_draft_computed_tokens)
        for request in nearest[: self._limits.max_sequences]:
            start = request.num_draft_computed_tokens
            end = len(request.tokens) + len(drafts[request])
            stop = min(end, start + budget)
            chunk = Chunk(request, start, stop, int(stop == end), drafts[request])
            if start < stop <= self._manifest.max_context and max(chunk.tokens) < self._manifest.vocab_size:
                if self.slots:
                    if not (own := self.slots.begin_step(chunk)):
                        continue
                    slots.append(own)
                chunks.append(chunk)
                budget -= stop - start
        step = self._scheduler.make_draft_step(chunks)
        if slots:
            step = [
                x._replace(state_read=read, state_writes={x.stop: write})
                for x, (read, write) in zip(step, slots, strict=True)
            ]
        rows = iter(self.executor.run(step) if step else ())
        for chunk, segment in zip(chunks, step, strict=True):
            chunk.request.num_draft_computed_tokens = chunk.stop
            for page in segment.page_table[chunk.start // self._page_size :]:
                self._keys.pop(page, None)
            self._publish(chunk.request, chunk.start)
        found = {chunk.request: self._match_vocab_size(next(rows)) for chunk in chunks if chunk.num_logits}
        return found, self._limits.max_tokens - budget

    def roll_back(self, request: Request, start: int) -> None:
        """Forget rejected draft tokens, after a step that computed a request from `start`."""
        request.num_draft_computed_tokens = min(request.num_draft_computed_tokens, request.num_computed_tokens)
        self._publish(request, start)
        if self.slots:
            self.slots.roll_back(request)

    def remove(self, request: Request) -> None:
        """Forget a request that has finished or was cancelled."""
        if self.slots:
            self.slots.free(request)

    def _publish(self, request: Request, start: int) -> None:
        """Note which prefix each page from position `start` now holds, so that a later request can skip it."""
        full = min(request.num_draft_computed_tokens // self._page_size, len(request.page_keys))
        for number in range(start // self._page_size, full):
            page = self._scheduler.cache.page_table(request, (number + 1) * self._page_size)[-1]
            self._keys[page] = request.page_keys[number]

    def _match_vocab_size(self, row: Row) -> Logits | int:
        """Return a row of the model's `vocab_size`, since the two embeddings may be padded differently."""
        if isinstance(row, int):
            return min(row, self._model_vocab_size - 1)
        assert isinstance(row, np.ndarray), "a draft is asked for no log-probabilities"
        missing = self._model_vocab_size - len(row)
        return np.pad(row, (0, missing), constant_values=-np.inf) if missing > 0 else row[: self._model_vocab_size]
