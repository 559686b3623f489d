"""Run texts through a plan that gives one row for each: an embedder, a reranker or a classifier."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast.runtime.core.generation import Findings, Generation
from precast.runtime.engine_client import EngineClient
from precast.runtime.errors import ContextLengthError, EngineError, OptionError
from precast.runtime.executor.interface import Row
from precast.runtime.params import SamplingParams, check_number
from precast.runtime.plan.tasks import Pooling, Task
from precast.runtime.results import Classification, Piece, RankedDocument
from precast.runtime.text.backend import Encoded
from precast.runtime.text.tokenizer import Tokenizer
from precast.runtime.text.truncation import Frame

Text = str | Sequence[int]
"""A text, or all of its token ids, with those that the tokenizer would add."""

Pair = tuple[str, str]
Rows = NDArray[np.float32]

_NO_REPLY = SamplingParams(max_tokens=0, temperature=0)


class TextRun(Generation):
    """A request that generates nothing, and writes its one row of output to `row`."""

    def __init__(self, encoded: Encoded, row: Rows, tokenizer: Tokenizer, tier: str, owner: bytes, ahead: int) -> None:
        super().__init__(encoded.tokens, _NO_REPLY, tokenizer, max_tokens=0, tier=tier, owner=owner)
        self.watch_logits(functools.partial(_keep_row, row), start=len(encoded.tokens) - 1)
        self.request.token_types = encoded.types
        self.request.num_tokens_ahead = ahead
        self._row = row

    def advance(self, position: int, logits: Row) -> Piece:
        super().advance(position, logits)
        if not np.isfinite(self._row).all():
            raise EngineError("The model's output is NaN or infinite. Compile it again with --quant none, to compare.")
        return Piece(text="", token_ids=[], finish_reason="stop")

    def findings(self) -> Findings:
        return super().findings()._replace(output=self._row)

    def adopt(self, findings: Findings) -> None:
        super().adopt(findings)
        self._row[:] = findings.output


def _keep_row(row: Rows, position: int, output: Rows) -> None:
    row[:] = output


@dataclass(frozen=True)
class TextBatch:
    """Texts that are ready to run. Once all of `generations` have finished, `rows` holds the plan's outputs."""

    generations: Sequence[Generation]
    rows: Rows
    pooling: Pooling

    @property
    def num_tokens(self) -> int:
        return sum(generation.num_prompt_tokens for generation in self.generations)

    def embeddings(self, dimensions: int | None = None) -> Rows:
        """Return the rows, or their first `dimensions` numbers scaled back to each row's length."""
        if dimensions in (None, self.rows.shape[1]):
            return self.rows
        kept = self.rows[:, :dimensions]
        whole, own = (np.linalg.norm(rows, axis=1, keepdims=True) for rows in (self.rows, kept))
        scaled: Rows = kept * (whole / np.maximum(own, np.float32(1e-12)))
        return scaled

    def ranking(self, top_n: int | None = None) -> list[RankedDocument]:
        """Return the documents, best first. The order is the logits', which a sigmoid could round to a tie."""
        scores = activate(self.rows, self.pooling)[:, 0].tolist()
        order = np.argsort(-self.rows[:, 0], kind="stable")[:top_n].tolist()
        return [RankedDocument(index, scores[index]) for index in order]

    def classifications(self) -> list[Classification]:
        """Return each text's best label, and the score of every label."""
        labels = self.pooling.labels
        scores = activate(self.rows, self.pooling).tolist()
        return [Classification(labels[best], own) for best, own in zip(self.rows.argmax(axis=1), scores, strict=True)]


def activate(logits: Rows, pooling: Pooling) -> NDArray[np.float64]:
    """Return the scores that a classifier's logits stand for."""
    wide = logits.astype(np.float64)
    if pooling.activation == "identity":
        return wide
    total = np.logaddexp(0, wide) if pooling.activation == "sigmoid" else np.logaddexp.reduce(wide, 1, keepdims=True)
    scores: NDArray[np.float64] = np.exp(wide - total)
    return scores


@dataclass(frozen=True)
class Pooler:
    """Checks one caller's texts against a plan. `truncate` cuts long ones, to that many tokens if it is a number."""

    core: EngineClient
    truncate: bool | int = False
    tier: str = "default"
    owner: bytes = b""
    places: Sequence[str] = ()  # where each text came from, for errors

    def embed(
        self, texts: str | Iterable[Text], prompt_name: str | None, dimensions: int | None, field: str = "texts"
    ) -> TextBatch:
        """Prepare texts for an embedder, each after the prompt of that name or else the model's default one."""
        pooling = self._pooling("embed")
        if dimensions is not None:
            check_number("dimensions", dimensions, Integral, 1, self.core.plan.manifest.output_size)
        if any(map(_is_pair, listed := _listed(texts, field))):
            raise OptionError(f"{field} holds a pair of texts, and an embedding is of one. Join them.", field=field)
        return self._prepare(listed, pooling, prompt_name, field)

    def rerank(self, query: str, documents: str | Iterable[str], top_n: int | None) -> TextBatch:
        """Prepare the pair of the query with each document."""
        pooling = self._pooling("rerank")
        if top_n is not None:
            check_number("top_n", top_n, Integral, 1)
        listed = _listed(documents, "documents")
        for field, texts in (("query", [query]), ("documents", listed)):
            if others := [type(text).__name__ for text in texts if not isinstance(text, str)]:
                raise OptionError(f"{field} must be text, not {others[0]}.", field=field)
        return self._prepare([(query, document) for document in listed], pooling, None, "documents")

    def classify(self, texts: str | Iterable[Text | Pair], field: str = "texts") -> TextBatch:
        """Prepare texts, or pairs of texts, for a classifier."""
        return self._prepare(_listed(texts, field), self._pooling("classify"), None, field)

    def _pooling(self, task: Task) -> Pooling:
        self.core.plan.require_task(task)
        assert self.core.plan.manifest.pooling
        return self.core.plan.manifest.pooling

    def _prepare(self, texts: list[Any], pooling: Pooling, prompt_name: str | None, field: str) -> TextBatch:
        core = self.core
        limit = self._limit()
        prompt = _prompt(pooling, prompt_name)
        written = {i: _spell(x, prompt, pooling) for i, x in enumerate(texts) if isinstance(x, str) or _is_pair(x)}
        if prompt_name and len(written) < len(texts):
            raise OptionError("A prompt goes before text, not token ids. Leave out prompt_name.", field="prompt_name")
        encodings = dict(zip(written, core.tokenizer.encode_batch(list(written.values()), field), strict=True))
        rows = np.empty((len(texts), core.plan.manifest.output_size), np.float32)
        generations = []
        ahead = 0
        for number, row in enumerate(rows):
            tokens, types = encodings.get(number, (texts[number], ()))
            encoded = Encoded(core.check_tokens(tokens, field), types)
            if not encoded.tokens:
                raise OptionError(f"{self._place(field, number)} is empty. Give at least one token.", field=field)
            if len(encoded.tokens) > limit:
                if self.truncate is False:
                    raise _too_long(self._place(field, number), field, len(encoded.tokens), limit, core.max_context)
                encoded = self._cut(encoded, written.get(number), limit, pooling)
            generations.append(TextRun(encoded, row, core.tokenizer, self.tier, self.owner, ahead))
            ahead += len(encoded.tokens)
        return TextBatch(generations, rows, pooling)

    def _place(self, field: str, number: int) -> str:
        return self.places[number] if self.places else f"{field}[{number}]"

    def _limit(self) -> int:
        """Return the most tokens in a text. A decoder's must also fit its KV cache."""
        core = self.core
        most = min(core.max_context, core.cache_tokens) if core.plan.manifest.state else core.max_context
        return most if isinstance(self.truncate, bool) else min(self.truncate, most)

    def _cut(self, encoded: Encoded, text: str | Pair | None, limit: int, pooling: Pooling) -> Encoded:
        frame = self._frames[isinstance(text, tuple)]
        if limit <= frame.size:
            raise OptionError(f"The model adds {frame.size} tokens of its own, so {limit} leave no text. Allow more.")
        first = len(self.core.tokenizer.encode(text[0], add_special_tokens=False)) if isinstance(text, tuple) else None
        return frame.truncate(encoded, limit, first=first, from_left=pooling.truncation_side == "left")

    @functools.cached_property
    def _frames(self) -> dict[bool, Frame]:
        return {pair: Frame.of(self.core.tokenizer, pair=pair) for pair in (False, True)}


def _listed(texts: object, field: str) -> list[Any]:
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | dict):
        raise OptionError(f"{field} must be text or a list of texts, not {type(texts).__name__}.", field=field)
    return list(texts)


def _is_pair(text: object) -> bool:
    return isinstance(text, tuple | list) and len(text) == 2 and all(isinstance(part, str) for part in text)


def _prompt(pooling: Pooling, name: str | None) -> str:
    if name is not None and name not in pooling.prompts:
        remedy = f"Choose from {', '.join(pooling.prompts)}" if pooling.prompts else "Put yours before each text"
        raise OptionError(f"This model has no prompt named {str(name)[:80]!r}. {remedy}.", field="prompt_name")
    return pooling.prompts.get(name or pooling.default_prompt or "", "")


def _spell(text: str | Pair, prompt: str, pooling: Pooling) -> str | Pair:
    """Return what the tokenizer is given for a text or a pair."""
    if not isinstance(text, str):
        return str(_spell(text[0], prompt, pooling)), str(_spell(text[1], "", pooling))
    return (prompt + text).lower() if pooling.lowercase else prompt + text


def _too_long(place: str, field: str, count: int, limit: int, max_context: int) -> ContextLengthError:
    what = f"{place} and the query have" if field == "documents" else f"{place} has"
    bound = "This model's maximum context length is" if limit == max_context else "The KV cache holds"
    return ContextLengthError(
        f"{what} {count:,} tokens. {bound} {limit:,} tokens. "
        "Split the text, or have the rest dropped with the option truncate.",
        field=field,
    )
