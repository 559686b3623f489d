"""Choose each row's token on the GPU, as the runtime's NumPy sampler does, and hand chosen tokens to the next step.

    logits     [rows, vocab_size] float32, which the bias, the penalties and the mask change in place
    requests   int32: each row's `Setting`s, and then the lists and masks that they point to
    chosen     [rows, 4] int32: the token, or `vocab_size` if there is none. For log-probabilities, then the bits of
               its raw logit, of the largest raw logit, and of the sum of exp(logit - largest)
    top        [rows, MAX_LOGPROBS, 2] int32: the likeliest tokens, each with the bits of its raw logit

A block takes a row, so a row's token depends on no other. Nothing is sorted. Top-k, top-p and the sample itself each
ask where a running sum passes a goal, and a radix search finds that in a few passes over the row. Every thread adds
into bins of its own, so the sums have one order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from precast.runtime.params import MAX_LOGPROBS
from precast.runtime.sampling.row_sampling import Setting
from precast.targets.codegen.tir import (
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
    cast,
    index,
    let,
    load,
    loop,
    magnitude_bits,
    parameter,
    splat,
    store,
    when,
)
from precast.targets.gpu.device import WARP_SIZE, Thread, Vendor, launch
from precast.targets.gpu.rowwise import LOWEST, THREADS, block_reduce
from precast.targets.layout.tiling import ceil_div

MAX_THREADS = 512  # whose bins take 32 KiB of shared memory
LOADS_IN_FLIGHT = 8  # of each thread
RADIX_BITS = 4
BINS = 1 << RADIX_BITS
LARGEST_KEY = 0x7F7FFFFF  # the bits of the largest float
HIGHEST = 3e38  # stands for a logit that is NaN or infinite
FORBIDDEN = -3.4e38  # the logit of a token that the mask leaves out

Weigh = Callable[[Expr, Expr], tuple[Expr, Callable[[], Expr]]]
"""Takes a token and its logit. Returns its int32 key, and a function that computes what it adds to the running sum."""


def sample_kernel(vendor: Vendor, vocab_size: int) -> tirx.PrimFunc:
    """Return `sample(logits, requests, tokens, chosen, top)`, where `tokens` are the step's."""
    threads = min(MAX_THREADS, vendor.max_threads, max(2 * WARP_SIZE, 1 << (vocab_size // 32).bit_length()))
    rows = tirx.Var("rows", "int64")
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name("sample")
        T.func_attr({"tirx.is_scheduled": True})
        logits = parameter("logits", (rows, vocab_size), "float32")
        requests = parameter("requests", (tirx.Var("num_words", "int64"),), "int32")
        tokens = parameter("tokens", (tirx.Var("num_tokens", "int64"),), "int32")
        chosen = parameter("chosen", (rows, 4), "int32")
        top = parameter("top", (rows, MAX_LOGPROBS, 2), "int32")
        with launch(vendor, [rows], threads) as thread:
            _Row(thread, logits, requests, vocab_size).choose(tokens, chosen, top)
    return builder.get()


def feed_kernel(vendor: Vendor, vocab_size: int) -> tirx.PrimFunc:
    """Return `feed(tokens, chosen)`, which puts the token of row `i` in the place of each `-1 - i`."""
    count = tirx.Var("num_tokens", "int64")
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name("feed")
        T.func_attr({"tirx.is_scheduled": True})
        tokens = parameter("tokens", (count,), "int32")
        chosen = parameter("chosen", (tirx.Var("rows", "int64"), 4), "int32")
        with launch(vendor, [1], THREADS) as thread, thread.strided(count) as i, when(load(tokens, i) < 0):
            # A row that had no token has failed, and its next is thrown away. That must still be one to look up.
            store(tokens, i, value=tirx.min(load(chosen, -1 - load(tokens, i), 0), _int(vocab_size - 1)))
    return builder.get()


class _Row:
    """Writes the code for one block's row. Every condition around a barrier is the same for the whole block.

    `block_reduce` is called in loops here. That is safe, since another barrier always lies between two turns of a call.
    """

    def __init__(self, thread: Thread, logits: Buffer, requests: Buffer, vocab_size: int) -> None:
        self._thread = thread
        self._row = thread.block[0]
        self._logits = logits
        self._requests = requests
        self._vocab_size = vocab_size
        self._bins = allocate((BINS, thread.count), "float32", "shared")
        self._sums = allocate((BINS,), "float32", "shared")

    def choose(self, tokens: Buffer, chosen: Buffer, top: Buffer) -> None:
        """Write all that the block does."""
        is_first = self._thread.number == 0
        is_valid = Variable(_int(1))
        with when(self._setting(Setting.ALTERNATIVES) >= 0):
            self._report_likeliest(chosen, top, is_valid)
        self._count_unseen(tokens)
        self._change_logits()
        peak, best = self._best_after(splat(HIGHEST, 1), _int(-1))
        token = Variable(tirx.Select(is_valid.get() == 1, best, _int(self._vocab_size)))
        with when(tirx.all(self._real(Setting.TEMPERATURE) > 0, token.get() < self._vocab_size)):
            token.set(self._sample(peak))
        result = let(token.get())
        with when(is_first):
            store(chosen, self._row, 0, value=result)
        with when(tirx.all(self._setting(Setting.ALTERNATIVES) >= 0, result < self._vocab_size)):
            with when(is_first):
                store(chosen, self._row, 1, value=bitcast("int32", let(load(self._logits, self._row, result))))
            for start in (Setting.SEEN_START, Setting.BIAS_START):  # the earliest change kept the raw logit
                self._thread.vendor.barrier()
                with self._pairs(start) as pair, when(load(self._requests, pair) == result):
                    store(chosen, self._row, 1, value=load(self._requests, pair + 1))

    def _report_likeliest(self, chosen: Buffer, top: Buffer, is_valid: Variable) -> None:
        """Write the likeliest tokens, and what normalizes the raw logits."""
        peak = Variable(splat(0.0, 1))
        logit = Variable(splat(HIGHEST, 1))
        token = Variable(_int(-1))
        with loop(tirx.max(self._setting(Setting.ALTERNATIVES), _int(1))) as rank:
            next_logit, next_token = self._best_after(let(logit.get()), let(token.get()))
            logit.set(next_logit)
            token.set(next_token)
            with when(rank == 0):
                peak.set(next_logit)
                is_valid.set(cast("int32", next_token < self._vocab_size))
            with when(self._thread.number == 0):
                store(top, self._row, rank, 0, value=next_token)
                store(top, self._row, rank, 1, value=bitcast("int32", next_logit))
        largest = let(peak.get())
        own = Variable(splat(0.0, 1))
        self._each_logit(lambda _, x: own.set(own.get() + tirx.exp(x - largest)))
        total = block_reduce(self._thread, tirx.Add, own.get())
        with when(self._thread.number == 0):
            store(chosen, self._row, 2, value=bitcast("int32", largest))
            store(chosen, self._row, 3, value=bitcast("int32", total))

    def _count_unseen(self, tokens: Buffer) -> None:
        """Count the token that the last step chose, which the host did not know. The list ends with a blank pair."""
        requests = self._requests
        with when(self._setting(Setting.UNSEEN) >= 0):
            token = let(load(tokens, self._setting(Setting.UNSEEN)))
            place = Variable(self._setting(Setting.SEEN_START) + 2 * self._setting(Setting.SEEN_PAIRS) - 2)
            with self._pairs(Setting.SEEN_START) as pair, when(load(requests, pair) == token):
                place.set(cast("int32", pair))
            found = block_reduce(self._thread, tirx.min, place.get())
            with when(self._thread.number == 0):
                store(requests, found, value=token)
                store(requests, found + 1, value=load(requests, found + 1) + 1)
            self._thread.vendor.barrier()

    def _change_logits(self) -> None:
        """Apply the bias, the penalties and the mask. Each pair is left holding the logit that it changed."""

        def add_bias(logit: Expr, bits: Expr) -> Expr:
            return logit + bitcast("float32", bits)

        def penalize(logit: Expr, count: Expr) -> Expr:
            repetition = self._real(Setting.REPETITION_PENALTY)
            counted = cast("float32", count) * self._real(Setting.FREQUENCY_PENALTY)
            penalty = tirx.Select(count > 0, counted + self._real(Setting.PRESENCE_PENALTY), splat(0.0, 1))
            return tirx.Select(logit > 0, logit / repetition, logit * repetition) - penalty

        for start, change in ((Setting.BIAS_START, add_bias), (Setting.SEEN_START, penalize)):
            with self._pairs(start) as pair, when((token := let(load(self._requests, pair))) >= 0):
                logit = let(load(self._logits, self._row, token))
                store(self._logits, self._row, token, value=change(logit, let(load(self._requests, pair + 1))))
                store(self._requests, pair + 1, value=bitcast("int32", logit))
            self._thread.vendor.barrier()
        mask = self._setting(Setting.MASK_START)
        with when(mask > 0), self._thread.strided(self._vocab_size) as token:
            bit = load(self._requests, index(mask) + token // 32) >> cast("int32", token % 32) & 1
            with when(bit == 0):
                store(self._logits, self._row, token, value=splat(FORBIDDEN, 1))
        self._thread.vendor.barrier()

    def _best_after(self, last_logit: Expr, last_token: Expr) -> tuple[Expr, Expr]:
        """Return the next logit and token in order of falling logit and rising token.

        The token is `vocab_size` if none is left, or if the row has a NaN or a positive infinity.
        """
        none = _int(self._vocab_size)
        highest = Variable(splat(LOWEST, 1))
        best = Variable(none)

        def visit(token: Expr, logit: Expr) -> None:
            follows = tirx.any(logit < last_logit, tirx.all(logit == last_logit, token > last_token))
            with when(tirx.all(follows, logit > highest.get())):
                highest.set(logit)
                best.set(token)
            with when(tirx.all(magnitude_bits(logit) > LARGEST_KEY, bitcast("int32", logit) != 0xFF800000 - 2**32)):
                highest.set(splat(HIGHEST, 1))
                best.set(none)

        self._each_logit(visit)
        peak = block_reduce(self._thread, tirx.max, highest.get())
        return peak, block_reduce(self._thread, tirx.min, tirx.Select(highest.get() == peak, best.get(), none))

    def _sample(self, peak: Expr) -> Expr:
        """Return the token. A token's gap below the peak has bits that order as it does, so each filter limits them."""
        temperature = self._real(Setting.TEMPERATURE)
        top_k = cast("float32", self._setting(Setting.TOP_K))
        top_p = self._real(Setting.TOP_P)
        min_p = self._real(Setting.MIN_P)
        zero = splat(0.0, 1)

        def gap(logit: Expr) -> Expr:
            return magnitude_bits(let(peak - logit))

        def weight(logit: Expr) -> Expr:
            return let(tirx.exp((logit - peak) / temperature))

        widest = Variable(_int(LARGEST_KEY))
        with loop(2) as phase, when(tirx.any(tirx.all(phase == 0, top_k > 0), tirx.all(phase == 1, top_p < 1))):

            def by_gap(_: Expr, logit: Expr) -> tuple[Expr, Callable[[], Expr]]:
                return gap(logit), lambda: tirx.Select(tirx.all(phase == 0, (x := weight(logit)) > 0), zero + 1, x)

            amount = let(tirx.Select(phase == 0, top_k, zero))
            widest.set(self._search(by_gap, let(widest.get()), amount, let(tirx.Select(phase == 0, zero, top_p))))
        limit = let(widest.get())

        def by_token(token: Expr, logit: Expr) -> tuple[Expr, Callable[[], Expr]]:
            key = tirx.Select(gap(logit) <= limit, token, _int(-1))
            return key, lambda: tirx.Select((x := weight(logit)) >= min_p, x, zero)

        return self._search(by_token, _int(self._vocab_size - 1), zero, self._real(Setting.UNIFORM), are_tokens=True)

    def _search(self, weigh: Weigh, largest: Expr, amount: Expr, share: Expr, *, are_tokens: bool = False) -> Expr:
        """Return the key, from 0 to `largest`, at which the running sum reaches `amount` plus `share` of the total.

        If it never does, that is the last key that adds anything. Keys that `are_tokens` spare reading the whole row.
        """
        thread = self._thread
        low = Variable(_int(0))
        high = Variable(largest)
        goal = Variable(amount)  # what is left of it at `low`
        with loop(32 // RADIX_BITS) as turn, when(low.get() < high.get()):
            first = let(low.get())
            last = let(high.get())
            shifts = Variable(_int(0))
            with loop(32 - RADIX_BITS), when((last - first) >> shifts.get() >= BINS):
                shifts.set(shifts.get() + 1)
            shift = let(shifts.get())
            with loop(BINS) as number:
                store(self._bins, number, thread.number, value=splat(0.0, 1))
            least = Variable(last)
            most = Variable(first)

            def visit(token: Expr, logit: Expr) -> None:
                key, measure = weigh(token, logit)
                with when(tirx.all((key := let(key)) >= first, key <= last)):
                    own = (let((key - first) >> shift), thread.number)
                    store(self._bins, *own, value=measure() + load(self._bins, *own))
                    least.set(tirx.min(least.get(), key))
                    most.set(tirx.max(most.get(), key))

            self._each_logit(visit, (first, last + 1) if are_tokens else None)
            # The keys that are present bound the search too, which ends it once only one is left.
            lowest = block_reduce(thread, tirx.min, least.get())
            highest = block_reduce(thread, tirx.max, most.get())
            start = let(first + (self._find_bin(goal, tirx.Select(turn == 0, share, splat(0.0, 1))) << shift))
            low.set(tirx.max(start, lowest))
            high.set(start + tirx.min((_int(1) << shift) - 1, highest - start))
        return let(low.get())

    def _find_bin(self, goal: Variable, share: Expr) -> Expr:
        """Add `share` of the bins' total to `goal`, return the bin where that is reached, and subtract those before."""
        thread = self._thread
        warps = thread.count // WARP_SIZE
        with loop(BINS // warps) as turn:
            number = let(turn * warps + thread.warp)
            part = Variable(splat(0.0, 1))
            with loop(warps) as i:
                part.set(part.get() + load(self._bins, number, i * WARP_SIZE + thread.lane))
            total = thread.warp_reduce(tirx.Add, part.get())
            with when(thread.lane == 0):
                store(self._sums, number, value=total)
        thread.vendor.barrier()
        running = Variable(splat(0.0, 1))
        with loop(BINS) as number:
            running.set(running.get() + load(self._sums, number))
        wanted = let(goal.get() + share * running.get())
        running.set(splat(0.0, 1))
        found = Variable(_int(0))
        with loop(BINS) as number, when(load(self._sums, number) > 0):
            with when(tirx.any(running.get() < wanted, running.get() == 0)):
                found.set(cast("int32", number))
                goal.set(wanted - running.get())
            running.set(running.get() + load(self._sums, number))
        return let(found.get())

    def _each_logit(self, visit: Callable[[Expr, Expr], None], span: tuple[Expr, Expr] | None = None) -> None:
        """Have `visit(token, logit)` write code for this thread's share of the row, or of a span of it, in order."""
        thread = self._thread
        start, stop = span or (_int(0), _int(self._vocab_size))
        loads = min(LOADS_IN_FLIGHT, max(self._vocab_size // (LOADS_IN_FLIGHT * thread.count), 1))
        with loop(ceil_div(stop - start, loads * thread.count)) as turn:
            own = let(start + cast("int32", turn * loads * thread.count + thread.number))
            tokens = [own + i * thread.count for i in range(loads)]
            logits = [let(load(self._logits, self._row, tirx.min(x, _int(self._vocab_size - 1)))) for x in tokens]
            for token, logit in zip(tokens, logits, strict=True):
                with when(token < stop):
                    visit(token, logit)

    @contextmanager
    def _pairs(self, start: Setting) -> Iterator[Expr]:
        """Loop over the places of this thread's pairs in a list, whose length is the setting after `start`."""
        first = self._setting(start)
        with self._thread.strided(index(self._setting(Setting(start + 1)))) as i:
            yield let(index(first) + 2 * i)

    def _setting(self, which: Setting) -> Expr:
        return let(load(self._requests, self._row * len(Setting) + int(which)))

    def _real(self, which: Setting) -> Expr:
        return let(bitcast("float32", self._setting(which)))


def _int(value: int) -> Expr:
    return splat(value, 1, "int32")
