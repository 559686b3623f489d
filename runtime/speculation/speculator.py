"""Decide how many guesses a step checks: as many as give the most tokens for the time.

Guesses never decide a token. Each position is sampled as it would be without them, and a guess that equals the
sampled token only means that the next position's logits are there already.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from precast.runtime.executor import Executor, Row
from precast.runtime.generation import Generation
from precast.runtime.scheduler import Chunk, Request, Scheduler
from precast.runtime.speculation.costs import DRAFT, StepCosts
from precast.runtime.speculation.draft import Draft
from precast.runtime.speculation.ngram import NgramLookup
from precast.runtime.speculation.odds import Kind, Odds

MAX_GUESSES = 15
DEPTHS = (1, 3)  # how many more guesses are weighed at once, to see past a size that costs more than the next
LEAST_CHANCE = 0.1
LEAST_GAIN = 1.03  # over a plain step; less than this is within the error of the costs
FREE_GUESS_SHARE = 0.7  # a lookup with this much of the draft's chance is preferred, since it costs nothing
REQUEST_MEMORY, ENGINE_MEMORY = 64, 256  # in steps
REQUEST_TRUST, ENGINE_TRUST = 3, 12  # in guesses
ANY_DRAFT = Kind("draft", 0.6)  # whose confidence is not known
DRAFT_KINDS = [Kind("draft", confidence) for confidence in (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)]


class _Guess(NamedTuple):
    token: int
    kind: Kind
    chance: float  # that it is right, and all before it too


@dataclass(eq=False)
class _Sequence:
    generation: Generation
    odds: Odds
    lookup: NgramLookup | None
    guesses: list[_Guess] = field(default_factory=list)  # for this step, whether or not it checks them
    draft_chance: float = 0  # for this step, that a guess which the draft has yet to make is right

    @property
    def request(self) -> Request:
        return self.generation.request

    @property
    def has_room(self) -> bool:
        """A reply's last token is never computed, so it is not worth a guess."""
        return len(self.guesses) < min(MAX_GUESSES, self.generation.num_tokens_left - 1)

    @property
    def chance_so_far(self) -> float:
        return self.guesses[-1].chance if self.guesses else 1

    def chance_of(self, kind: Kind) -> float:
        """For one more guess."""
        return self.odds.chance(kind) * self.chance_so_far

    def guess_from(self, row: Row) -> bool:
        """Add the draft's choice, unless its logits are not numbers."""
        if isinstance(row, int):
            token, kind = row, ANY_DRAFT
        elif found := self.generation.sampler.guess(row, ahead=len(self.guesses)):
            token, confidence = found
            kind = min(DRAFT_KINDS, key=lambda other: abs(other.expected - confidence))
        else:
            return False
        self.guesses.append(_Guess(token, kind, self.chance_of(kind)))
        return True

    def score(self, tokens: list[int]) -> None:
        """Learn from the tokens that a step chose."""
        for guess, token in zip(self.guesses, tokens, strict=False):
            self.odds.record(guess.kind, guess.token == token)
        self.guesses.clear()
        self.odds.age()


class Speculator:
    """Runs the engine's steps with guesses added, and learns from how they went."""

    def __init__(
        self,
        scheduler: Scheduler,
        *,
        ngram: bool,
        draft: Draft | None,
        warm_up_steps: int = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._scheduler, self._ngram, self.draft, self._clock = scheduler, ngram, draft, clock
        self._warm_up_steps = warm_up_steps
        self._sequences: dict[Request, _Sequence] = {}
        self._odds = Odds(ENGINE_MEMORY, ENGINE_TRUST)
        self._costs = StepCosts(scheduler.max_step_tokens, draft.relative_size if draft else 1)

    def add(self, generation: Generation) -> None:
        """Start following a request."""
        lookup = NgramLookup(generation.request.tokens) if self._ngram else None
        odds = Odds(REQUEST_MEMORY, REQUEST_TRUST, self._odds)
        self._sequences[generation.request] = _Sequence(generation, odds, lookup)

    def remove(self, request: Request) -> None:
        """Forget a request that has finished or was cancelled."""
        del self._sequences[request]

    def step(self, executor: Executor, chunks: list[Chunk]) -> tuple[Sequence[Row], dict[Request, list[int]]]:
        """Each chunk's rows, followed by one for each of its guesses; and those guesses."""
        decoding = all(chunk.request.num_pending_tokens == chunk.num_wanted == 1 for chunk in chunks)
        guesses = self._guess([self._sequences[c.request] for c in chunks]) if decoding else {}
        longer = [self._scheduler.extend(chunk, guesses.get(chunk.request, [])) for chunk in chunks]
        started = self._clock()
        rows = executor.step(longer)
        if self._scheduler.num_steps >= self._warm_up_steps:
            self._costs.record(sum(chunk.stop - chunk.start for chunk in longer), self._clock() - started)
        return rows, guesses

    def settle(self, chunks: list[Chunk]) -> None:
        """Once the step's tokens are chosen, score the guesses, and give back the pages of the wrong ones."""
        self._odds.age()
        for chunk in chunks:
            if sequence := self._sequences.get(chunk.request):
                sequence.score(chunk.request.tokens[chunk.stop :])
                self._scheduler.trim(chunk.request)
                if self.draft:
                    self.draft.settle(chunk.request, chunk.start)

    def _guess(self, sequences: list[_Sequence]) -> dict[Request, list[int]]:
        for sequence in sequences:
            self._look_up(sequence)
        spent = self._run_draft(self.draft, sequences) if self.draft else 0.0
        chosen, _ = self._choose(sequences, spent)
        counts = dict.fromkeys(sequences, 0)
        for sequence in chosen:
            counts[sequence] += 1
        return {
            sequence.request: [
                guess.token for guess in sequence.guesses[: self._scheduler.reserve(sequence.request, n)]
            ]
            for sequence, n in counts.items()
            if n
        }

    def _look_up(self, sequence: _Sequence) -> None:
        for token, kind in sequence.lookup.guesses() if sequence.lookup else ():
            if not sequence.has_room:
                return
            sequence.guesses.append(_Guess(token, kind, chance := sequence.chance_of(kind)))
            if chance < LEAST_CHANCE:
                return

    def _choose(self, sequences: list[_Sequence], spent: float) -> tuple[list[_Sequence], float]:
        """The owner of each guess that is worth checking, and the tokens then expected for a unit of cost."""
        ranked = [(guess.chance, s) for s in sequences for guess in s.guesses if guess.chance >= LEAST_CHANCE]
        ranked.sort(key=lambda entry: -entry[0])
        size, expected = len(sequences), float(len(sequences))
        best_count, best_rate = 0, expected / (spent + self._costs(size))
        least_rate = LEAST_GAIN * best_rate
        for count, (chance, _) in enumerate(ranked[: self._scheduler.max_step_tokens - size], 1):
            expected += chance
            if (rate := expected / (spent + self._costs(size + count))) > max(best_rate, least_rate):
                best_count, best_rate = count, rate
        return [sequence for _, sequence in ranked[:best_count]], best_rate

    def _run_draft(self, draft: Draft, sequences: list[_Sequence]) -> float:
        """Add a guess to some sequences at a time, for as long as that pays. Returns what it cost."""
        for sequence in sequences:
            sequence.draft_chance = sequence.odds.chance_of_any(ANY_DRAFT)
        looked_up = {
            s: s.guesses for s in sequences if s.guesses and s.guesses[0].chance < FREE_GUESS_SHARE * s.draft_chance
        }
        for sequence in looked_up:
            sequence.guesses = []
        spent = 0.0
        candidates, saving = self._worth_drafting([s for s in sequences if not s.guesses], sequences, spent)
        candidates = [s for s in candidates if self._worth_catching_up(draft, s, saving)]
        while candidates := self._worth_drafting(candidates, sequences, spent)[0]:
            spent += self._costs(len(candidates), DRAFT)
            candidates = self._draft_once(draft, candidates)
        for sequence, guesses in looked_up.items():
            sequence.guesses = sequence.guesses or guesses
        return spent

    def _worth_drafting(
        self, candidates: list[_Sequence], sequences: list[_Sequence], spent: float
    ) -> tuple[list[_Sequence], float]:
        """Those that should get another guess from the draft, and the cost that this saves for each of their tokens."""
        hopes = [(s.chance_so_far * s.draft_chance, s) for s in candidates if s.has_room]
        hopes.sort(key=lambda entry: -entry[0])
        if not hopes:
            return [], 0.0
        chosen, rate = self._choose(sequences, spent)
        size, best_count, best_saving, each = len(sequences) + len(chosen), 0, 0.0, 0.0
        for depth in DEPTHS:
            expected = 0.0
            for count, (chance, sequence) in enumerate(hopes[: (self._scheduler.max_step_tokens - size) // depth], 1):
                expected += chance * sum(sequence.draft_chance**later for later in range(depth))
                added = depth * self._costs(count, DRAFT) + self._costs(size + depth * count) - self._costs(size)
                if (saving := expected / rate - LEAST_GAIN * added) > best_saving:
                    best_count, best_saving, each = count, saving, saving / (count + expected)
        return [sequence for _, sequence in hopes[:best_count]], each

    def _worth_catching_up(self, draft: Draft, sequence: _Sequence, saving: float) -> bool:
        """A reply is taken to last as long again, so a short answer to a long prompt never pays for the draft."""
        generation, backlog = sequence.generation, draft.backlog(sequence.request)
        ahead = min(len(sequence.request.tokens) - generation.num_prompt_tokens, generation.num_tokens_left)
        return backlog <= 2 or self._costs(backlog, DRAFT) - self._costs(1, DRAFT) <= ahead * saving

    def _draft_once(self, draft: Draft, sequences: list[_Sequence]) -> list[_Sequence]:
        """Returns those that got a guess."""
        started = self._clock()
        roomy = [s for s in sequences if self._scheduler.reserve(s.request, len(s.guesses) + 1) > len(s.guesses)]
        rows, tokens = draft.step({s.request: [guess.token for guess in s.guesses] for s in roomy})
        guessed = [s for s in roomy if s.request in rows and s.guess_from(rows[s.request])]
        if tokens:
            self._costs.record(tokens, self._clock() - started, DRAFT)
        return guessed
