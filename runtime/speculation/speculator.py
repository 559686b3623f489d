"""Decide how many draft tokens a step verifies: as many as give the most tokens for the time.

A draft token never decides anything. Each position is sampled as it would be without it, and a draft token that equals
the sampled one only means that the next position's logits are there already.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from precast.runtime.core.generation import Generation
from precast.runtime.core.loop import Speculation
from precast.runtime.core.request import Chunk, Request
from precast.runtime.core.scheduler import Scheduler
from precast.runtime.executor.interface import Executor, Row
from precast.runtime.sampling.logits import Logits
from precast.runtime.speculation.acceptance import AcceptanceRates, DraftKind
from precast.runtime.speculation.costs import DRAFT, StepCosts
from precast.runtime.speculation.draft import DraftModel
from precast.runtime.speculation.ngram import NgramLookup

MAX_DRAFT_TOKENS = 15
DEPTHS = (1, 3)  # how many more tokens are weighed at once, to see past a size that costs more than the next
MIN_CHANCE = 0.1
MIN_GAIN = 1.03  # over a plain step; less than this is within the error of the costs
NGRAM_PREFERENCE = 0.7  # a lookup with this much of the draft model's chance is preferred, since it costs nothing
REQUEST_HALF_LIFE = 64  # in steps
ENGINE_HALF_LIFE = 256
REQUEST_PRIOR_WEIGHT = 3  # in draft tokens
ENGINE_PRIOR_WEIGHT = 12
ANY_DRAFT = DraftKind("draft", 0.6)  # whose confidence is not known
DRAFT_KINDS = [DraftKind("draft", confidence) for confidence in (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)]


class _DraftToken(NamedTuple):
    token: int
    kind: DraftKind
    chance: float  # that it is accepted, and all before it too


@dataclass(eq=False)
class _Sequence:
    """What the speculator keeps for one request."""

    generation: Generation
    rates: AcceptanceRates
    lookup: NgramLookup | None
    drafts: list[_DraftToken] = field(default_factory=list)  # for this step, whether or not it verifies them
    draft_rate: float = 0  # for this step, of a token that the draft model has yet to propose

    @property
    def request(self) -> Request:
        return self.generation.request

    @property
    def has_room(self) -> bool:
        """Whether another draft token could be of use. A reply's last token is never computed, so it is not drafted."""
        return len(self.drafts) < min(MAX_DRAFT_TOKENS, self.generation.num_tokens_left - 1)

    @property
    def chance_so_far(self) -> float:
        """The chance that all of its draft tokens are accepted."""
        return self.drafts[-1].chance if self.drafts else 1

    def append(self, token: int, kind: DraftKind) -> None:
        """Add a draft token after the others."""
        self.drafts.append(_DraftToken(token, kind, self.rates.rate(kind) * self.chance_so_far))

    def append_from(self, row: Logits | int) -> bool:
        """Add the draft model's choice and return True, unless its logits are not numbers."""
        if isinstance(row, int):
            self.append(row, ANY_DRAFT)
        elif found := self.generation.sampler.propose(row, ahead=len(self.drafts)):
            token, confidence = found
            self.append(token, min(DRAFT_KINDS, key=lambda kind: abs(kind.prior - confidence)))
        else:
            return False
        return True

    def score(self, tokens: list[int]) -> None:
        """Update the acceptance rates from the tokens that a step sampled, and clear the draft tokens."""
        for draft, token in zip(self.drafts, tokens, strict=False):
            self.rates.record(draft.kind, draft.token == token)
        self.drafts.clear()
        self.rates.age()


class Speculator(Speculation):
    """Adds draft tokens to the engine's steps, and learns from how they went."""

    def __init__(
        self,
        scheduler: Scheduler,
        *,
        ngram: bool,
        draft: DraftModel | None,
        warm_up_steps: int = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._scheduler = scheduler
        self._ngram = ngram
        self._draft = draft
        self._warm_up_steps = warm_up_steps
        self._clock = clock
        self._budget = min(scheduler.limits.max_tokens, scheduler.limits.max_logits)  # each token needs its logits
        self._sequences: dict[Request, _Sequence] = {}
        self._rates = AcceptanceRates(ENGINE_HALF_LIFE, ENGINE_PRIOR_WEIGHT)
        self._costs = StepCosts(scheduler.limits.max_tokens, draft.relative_size if draft else 1)

    def add(self, generation: Generation) -> None:
        lookup = NgramLookup(generation.request.tokens) if self._ngram else None
        rates = AcceptanceRates(REQUEST_HALF_LIFE, REQUEST_PRIOR_WEIGHT, self._rates)
        self._sequences[generation.request] = _Sequence(generation, rates, lookup)

    def remove(self, request: Request) -> None:
        del self._sequences[request]
        if self._draft:
            self._draft.remove(request)

    def close(self) -> None:
        if self._draft:
            self._draft.executor.close()

    def run(self, executor: Executor, chunks: list[Chunk]) -> tuple[Sequence[Row], dict[Request, list[int]]]:
        decoding = all(chunk.request.num_pending_tokens == chunk.num_logits == 1 for chunk in chunks)
        drafts = self._propose([self._sequences[chunk.request] for chunk in chunks]) if decoding else {}
        longer = [self._scheduler.extend(chunk, drafts.get(chunk.request, [])) for chunk in chunks]
        started = self._clock()
        rows = executor.run(self._scheduler.make_step(longer))
        if self._scheduler.num_steps >= self._warm_up_steps:
            self._costs.record(sum(chunk.stop - chunk.start for chunk in longer), self._clock() - started)
        return rows, drafts

    def roll_back(self, chunks: list[Chunk]) -> None:
        self._rates.age()
        for chunk in chunks:
            if sequence := self._sequences.get(chunk.request):
                sequence.score(chunk.request.tokens[chunk.stop :])
                self._scheduler.cache.roll_back(chunk.request)
                if self._draft:
                    self._draft.roll_back(chunk.request, chunk.start)

    def _propose(self, sequences: list[_Sequence]) -> dict[Request, list[int]]:
        """Return the draft tokens that the next step verifies, with room reserved for them in the KV cache."""
        for sequence in sequences:
            self._look_up(sequence)
        spent = self._run_draft(self._draft, sequences) if self._draft else 0.0
        chosen, _ = self._choose(sequences, spent)
        counts = dict.fromkeys(sequences, 0)
        for sequence in chosen:
            counts[sequence] += 1
        reserve = self._scheduler.cache.reserve
        return {
            sequence.request: [draft.token for draft in sequence.drafts[: reserve(sequence.request, count)]]
            for sequence, count in counts.items()
            if count
        }

    def _look_up(self, sequence: _Sequence) -> None:
        """Add n-gram draft tokens for as long as they have a fair chance."""
        if not sequence.lookup:
            return
        for token, kind in sequence.lookup.propose():
            if not sequence.has_room:
                return
            sequence.append(token, kind)
            if sequence.chance_so_far < MIN_CHANCE:
                return

    def _choose(self, sequences: list[_Sequence], spent: float) -> tuple[list[_Sequence], float]:
        """Return the owner of each draft token worth verifying, and the tokens then expected for a unit of cost."""
        ranked = [(draft.chance, s) for s in sequences for draft in s.drafts if draft.chance >= MIN_CHANCE]
        ranked.sort(key=lambda entry: -entry[0])
        size = len(sequences)
        expected = float(size)
        best_count = 0
        best_rate = expected / (spent + self._costs(size))
        min_rate = MIN_GAIN * best_rate
        for count, (chance, _) in enumerate(ranked[: self._budget - size], 1):
            expected += chance
            if (rate := expected / (spent + self._costs(size + count))) > max(best_rate, min_rate):
                best_count = count
                best_rate = rate
        return [sequence for _, sequence in ranked[:best_count]], best_rate

    def _run_draft(self, draft: DraftModel, sequences: list[_Sequence]) -> float:
        """Add a draft token to some sequences at a time, for as long as that pays. Return what it cost."""
        for sequence in sequences:
            sequence.draft_rate = sequence.rates.mean_rate(ANY_DRAFT)
        looked_up = {
            s: s.drafts for s in sequences if s.drafts and s.drafts[0].chance < NGRAM_PREFERENCE * s.draft_rate
        }
        for sequence in looked_up:
            sequence.drafts = []
        spent = 0.0
        candidates, saving = self._worth_drafting([s for s in sequences if not s.drafts], sequences, spent)
        candidates = [s for s in candidates if self._worth_catching_up(draft, s, saving)]
        while candidates := self._worth_drafting(candidates, sequences, spent)[0]:
            spent += self._costs(len(candidates), DRAFT)
            candidates = self._draft_once(draft, candidates)
        for sequence, drafts in looked_up.items():
            sequence.drafts = sequence.drafts or drafts
        return spent

    def _worth_drafting(
        self, candidates: list[_Sequence], sequences: list[_Sequence], spent: float
    ) -> tuple[list[_Sequence], float]:
        """Return those that should get another token from the draft model, and the cost saved for each token."""
        ranked = [(s.chance_so_far * s.draft_rate, s) for s in candidates if s.has_room]
        ranked.sort(key=lambda entry: -entry[0])
        if not ranked:
            return [], 0.0
        chosen, rate = self._choose(sequences, spent)
        size = len(sequences) + len(chosen)
        best_count = 0
        best_saving = 0.0
        saving_per_token = 0.0
        for depth in DEPTHS:
            expected = 0.0
            for count, (chance, sequence) in enumerate(ranked[: (self._budget - size) // depth], 1):
                expected += chance * sum(sequence.draft_rate**later for later in range(depth))
                added = depth * self._costs(count, DRAFT) + self._costs(size + depth * count) - self._costs(size)
                if (saving := expected / rate - MIN_GAIN * added) > best_saving:
                    best_count = count
                    best_saving = saving
                    saving_per_token = saving / (count + expected)
        return [sequence for _, sequence in ranked[:best_count]], saving_per_token

    def _worth_catching_up(self, draft: DraftModel, sequence: _Sequence, saving: float) -> bool:
        """Return whether drafting will repay the draft model's backlog, if the reply lasts as long again."""
        generation = sequence.generation
        backlog = draft.backlog(sequence.request)
        ahead = min(len(sequence.request.tokens) - generation.num_prompt_tokens, generation.num_tokens_left)
        return backlog <= 2 or self._costs(backlog, DRAFT) - self._costs(1, DRAFT) <= ahead * saving

    def _draft_once(self, draft: DraftModel, sequences: list[_Sequence]) -> list[_Sequence]:
        """Run one step of the draft model, and return the sequences that got a token."""
        started = self._clock()
        roomy = [s for s in sequences if self._scheduler.cache.reserve(s.request, len(s.drafts) + 1) > len(s.drafts)]
        rows, tokens = draft.run({s.request: [own.token for own in s.drafts] for s in roomy})
        drafted = [s for s in roomy if s.request in rows and s.append_from(rows[s.request])]
        if tokens:
            self._costs.record(tokens, self._clock() - started, DRAFT)
        return drafted
