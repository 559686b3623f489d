"""A smaller model, whose choices are guesses at the larger one's."""

from collections.abc import Mapping

import numpy as np

from precast.runtime.errors import OptionError
from precast.runtime.executor import Executor, Row
from precast.runtime.manifest import Manifest
from precast.runtime.plan import TOKENIZER, Plan
from precast.runtime.scheduler import Chunk, Request
from precast.runtime.text.tokenizer import Tokenizer


def require_same_tokens(draft: Plan, plan: Plan, tokenizer: Tokenizer) -> None:
    """Raise unless ids mean the same to both. Control tokens and the embedding's padding may differ."""
    definition = f"{TOKENIZER}/tokenizer.json"
    if draft.manifest.files[definition] == plan.manifest.files[definition]:
        return
    own, count = Tokenizer(draft.tokenizer_files()), tokenizer.num_ordinary_tokens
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


class Draft:
    """It has as many pages as the model and uses the model's page tables, so it needs no scheduler of its own.

    It computes a request's tokens only once it is asked for a guess, so an idle draft costs no time.
    """

    def __init__(self, executor: Executor, manifest: Manifest, *, vocabulary: int, relative_size: float) -> None:
        """`vocabulary` is the model's, and `relative_size` is the draft's weights over the model's."""
        self.executor, self.relative_size = executor, relative_size
        self.max_step_tokens, self._page_size = manifest.max_step_tokens, manifest.page_size
        self._max_context, self._vocabulary = manifest.max_context, manifest.vocabulary
        self._model_vocabulary = vocabulary
        self._keys: dict[int, bytes] = {}  # of the full pages that it has computed

    def backlog(self, request: Request) -> int:
        """The tokens to compute before a first guess, once any prefix that its pages still hold is skipped."""
        for number in range(request.num_draft_tokens // self._page_size, len(request.page_keys)):
            if self._keys.get(request.pages[number]) != request.page_keys[number]:
                break
            request.num_draft_tokens = (number + 1) * self._page_size
        return len(request.tokens) - request.num_draft_tokens

    def step(self, guessed: Mapping[Request, list[int]]) -> tuple[dict[Request, Row], int]:
        """The rows that follow these guesses, as far as one step gets, and how many tokens it computed."""
        chunks: dict[Request, Chunk] = {}
        budget = self.max_step_tokens
        for request in sorted(guessed, key=lambda request: len(request.tokens) - request.num_draft_tokens):
            longer, start = request.followed_by(guessed[request]), request.num_draft_tokens
            stop = min(len(longer.tokens), start + budget)
            if start < stop <= self._max_context and max(longer.tokens[start:stop]) < self._vocabulary:
                chunks[request] = Chunk(longer, start, stop, int(stop == len(longer.tokens)))
                budget -= stop - start
        rows = iter(self.executor.step(list(chunks.values())) if chunks else ())
        for request, chunk in chunks.items():
            request.num_draft_tokens = chunk.stop
            for number in range(chunk.start // self._page_size, -(-chunk.stop // self._page_size)):
                self._keys.pop(request.pages[number], None)
            self._publish(request, chunk.start)
        wanted = {request: self._widen(next(rows)) for request, chunk in chunks.items() if chunk.num_wanted}
        return wanted, self.max_step_tokens - budget

    def settle(self, request: Request, start: int) -> None:
        """Forget wrong guesses, after a step that computed a request from `start`."""
        request.num_draft_tokens = min(request.num_draft_tokens, request.num_computed_tokens)
        self._publish(request, start)

    def _publish(self, request: Request, start: int) -> None:
        full = min(request.num_draft_tokens // self._page_size, len(request.page_keys))
        for number in range(start // self._page_size, full):
            self._keys[request.pages[number]] = request.page_keys[number]

    def _widen(self, row: Row) -> Row:
        """As a row of the model's own, whose embedding may be padded to another size."""
        if isinstance(row, int):
            return min(row, self._model_vocabulary - 1)
        missing = self._model_vocabulary - len(row)
        return np.pad(row, (0, missing), constant_values=-np.inf) if missing > 0 else row[: self._model_vocabulary]
