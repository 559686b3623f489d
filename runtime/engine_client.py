"""The side of an engine that its callers see: check requests against a plan, and hand them to a loop that runs them."""

import functools
import os
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from precast.runtime.core.generation import Event, Generation, is_last
from precast.runtime.errors import ContextLengthError, OptionError
from precast.runtime.params import SamplingParams, check_number, has_format, with_defaults
from precast.runtime.plan.folder import Plan
from precast.runtime.reply import Reply
from precast.runtime.results import Piece, concatenate
from precast.runtime.sampling.categorical import SampleToken
from precast.runtime.sampling.penalties import Bias
from precast.runtime.sampling.sampler import Sampler
from precast.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from precast.runtime.chat.conversation import AnswerFormat, Conversation
    from precast.runtime.chat.model import ChatModel
    from precast.runtime.core.loop import Loop
    from precast.runtime.lora.adapter import Adapter
    from precast.runtime.text.grammar import Constraint, GrammarCompiler

Prompt = str | Sequence[int]

MAX_THREADS = 1024
MAX_CACHE_TOKENS = 2**27


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """How to load a plan. `BaseEngine` describes each field."""

    target: str | None = None
    gpu_layers: int | None = None
    threads: int | None = None
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    prefix_cache: bool = True
    speculate: str | None = None
    draft: Plan | str | os.PathLike[str] | None = None
    chat_template: str | os.PathLike[str] | None = None
    lora: Mapping[str, "str | os.PathLike[str] | Adapter"] | None = None

    @property
    def device(self) -> str | None:
        """The `target`, or the CPU if no layer is to run on a GPU."""
        may_be_gpu = self.target is None or str(self.target).startswith(("cuda", "rocm"))
        return "cpu" if self.gpu_layers == 0 and may_be_gpu else self.target


class Batching(NamedTuple):
    """How many replies each prompt gets, with consecutive seeds, and how they are scheduled."""

    n: int = 1
    tier: str = "default"
    owner: bytes = b""
    default_max_tokens: int | None = None


ONE = Batching()


class EngineClient(ABC):
    """Checks requests against a plan, and runs them on its `loop`, which may be in this process or on a cluster."""

    sample_kernel: SampleToken | None = None

    def __init__(self, plan: Plan | str | os.PathLike[str], options: EngineOptions) -> None:
        self.plan = Plan.of(plan)
        manifest = self.plan.manifest
        if manifest.task != "generate":  # a server gives all of its models the same options
            options = replace(options, speculate=None, draft=None, chat_template=None)
        self.options = options
        self.adapters = {} if options.lora is None else _fitting_adapters(self.plan, options.lora)
        limits = {"threads": MAX_THREADS, "max_context": manifest.max_context, "kv_cache_tokens": MAX_CACHE_TOKENS}
        for name, limit in limits.items():
            if (value := getattr(options, name)) is not None:
                check_number(name, value, Integral, 1, limit)
        if options.gpu_layers is not None:
            check_number("gpu_layers", options.gpu_layers, Integral, 0)
        if options.speculate not in (None, "ngram"):
            raise OptionError(
                f"speculate must be 'ngram', not {options.speculate!r}. For a draft model, give its plan as draft.",
                field="speculate",
            )
        if not isinstance(options.draft, Plan | str | os.PathLike | None):
            raise OptionError(f"draft must be the path of a plan, not {options.draft!r}.", field="draft")
        self.vocab_size = manifest.vocab_size
        self.max_context = options.max_context or manifest.max_context
        # Reading the tokenizer is the longest part of a start, and lets go of the GIL: TVM is imported meanwhile.
        with ThreadPoolExecutor(1, "precast-tokenizer") as background, ExitStack() as on_failure:
            tokenizer = background.submit(Tokenizer, _tokenizer_files(self.plan, options.chat_template))
            self.loop = self._start_loop(tokenizer.result)
            on_failure.callback(self.loop.close)
            self.tokenizer = tokenizer.result()
            if options.chat_template is not None:
                self.tokenizer.chat_template.check_limits()
            on_failure.pop_all()

    @property
    @abstractmethod
    def cache_tokens(self) -> int:
        """The tokens that the KV cache holds."""

    @abstractmethod
    def describe(self) -> str:
        """Return where the plan runs, for a log."""

    @abstractmethod
    def _start_loop(self, tokenizer: Callable[[], Tokenizer]) -> "Loop":
        """Load the plan wherever it is to run. `tokenizer` waits for that to be read."""

    def prepare(self, prompt: Prompt, params: SamplingParams, batching: Batching = ONE) -> Generation:
        """Return a request for a raw prompt that is known to be able to finish, or else raise an `OptionError`."""
        return next(self.prepare_all([prompt], params, None, batching))

    def prepare_all(
        self, prompts: Sequence[Prompt], params: SamplingParams, answer: "AnswerFormat | None", batching: Batching
    ) -> Iterator[Generation]:
        """Yield the requests for some raw prompts. They are held to `answer`, or else to the format in `params`."""
        self.plan.require_task("generate")
        constraint = None
        if answer := _answer_format(params, answer):
            from precast.runtime.chat.grammar import answer_grammar

            constraint = self.grammars.compile(answer_grammar(answer), answer.field)
        return self._generations(prompts, params, batching, constraint)

    def prepare_chat(
        self,
        conversation: "Conversation",
        params: SamplingParams,
        answer: "AnswerFormat | None" = None,
        batching: Batching = ONE,
    ) -> Iterator[Reply]:
        """Yield the replies to a conversation. Each is held to `answer`, or else to the format in `params`."""
        prepared = self.chat.prepare(conversation, _answer_format(params, answer))
        generations = self._generations(
            [prepared.prompt], params, batching, prepared.constraint, self.chat.shown_tokens, not prepared.continues
        )
        return (Reply(generation, prepared.new_parser()) for generation in generations)

    @functools.cached_property
    def chat(self) -> "ChatModel":
        """The model's reply format, learned on first use since raw prompts need none."""
        from precast.runtime.chat.model import ChatModel

        self.plan.require_task("generate")
        return ChatModel(self.tokenizer, self.vocab_size)

    @functools.cached_property
    def grammars(self) -> "GrammarCompiler":
        """The compiler of raw completions' grammars, made on first use since it reads the whole vocabulary."""
        from precast.runtime.text.grammar import GrammarCompiler

        return GrammarCompiler(self.tokenizer, self.vocab_size)

    def check_tokens(self, tokens: Sequence[int], field: str) -> list[int]:
        """Return the ids as a list, or raise if one is outside the vocabulary: kernels index by them unchecked."""
        if isinstance(tokens, bytes) or not isinstance(tokens, Sequence | np.ndarray):
            raise OptionError(f"{field} must be text or a list of token ids, not {type(tokens).__name__}.", field=field)
        if {*map(type, tokens)} == {int} and min(tokens) >= 0 and max(tokens) < self.vocab_size:
            return list(tokens)
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < self.vocab_size:
                raise OptionError(
                    f"{field} holds {token!r}; token ids run from 0 to {self.vocab_size - 1}.", field=field
                )
        return [int(token) for token in tokens]

    def stream(self, generation: Generation) -> Generator[Piece, None, None]:
        """Run a request, and yield its pieces as they come. Closing this cancels it."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        try:
            self.loop.submit([generation], lambda _, event: events.put(event))
            while isinstance(event := events.get(), Piece):
                yield event
                if event.finish_reason:
                    return
                self.loop.require_own_process()
            raise event
        finally:
            self.loop.cancel([generation])

    def complete(self, generations: Sequence[Generation]) -> Generator[Event, None, None]:
        """Run requests together, and yield each one's whole piece or its error, in the order given."""
        pieces: dict[Generation, list[Piece]] = {generation: [] for generation in generations}
        outcomes: dict[Generation, Event] = {}
        finished: queue.SimpleQueue[tuple[Generation, Event]] = queue.SimpleQueue()

        def collect(generation: Generation, event: Event) -> None:
            if isinstance(event, Piece):
                pieces[generation].append(event)
            if is_last(event):  # waking the caller for every token would take a core from the kernels
                finished.put((generation, event))

        try:
            self.loop.submit(generations, collect)
            for wanted in generations:
                while wanted not in outcomes:
                    done, event = finished.get()
                    outcomes[done] = concatenate(pieces.pop(done)) if isinstance(event, Piece) else event
                yield outcomes.pop(wanted)
        finally:
            self.loop.cancel(generations)

    def run_all(self, generations: Sequence[Generation]) -> None:
        """Run requests that keep their own results, and raise the first error that one meets."""
        with closing(self.complete(generations)) as outcomes:
            for outcome in outcomes:
                if not isinstance(outcome, Piece):
                    raise outcome

    def close(self) -> None:
        """End the threads and give back the memory."""
        self.loop.close()

    def _generations(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        batching: Batching,
        constraint: "Constraint | None",
        shown_tokens: frozenset[int] = frozenset(),
        starts_text: bool = False,
    ) -> Iterator[Generation]:
        """Yield `n` requests for each prompt. What they share is checked and stored once."""
        self.check_tokens(list(params.logit_bias or ()), "logit_bias")
        self.check_tokens(params.stop_token_ids, "stop_token_ids")
        adapter = self._adapter_number(params.lora)
        bias = Bias.of(params)
        params = with_defaults(replace(params, logit_bias=None), self.tokenizer.defaults)
        choices = [params if params.seed is None else replace(params, seed=params.seed + i) for i in range(batching.n)]
        for prompt in prompts:
            tokens = self._prompt_tokens(prompt)
            max_tokens = self._reply_limit(len(tokens), params.max_tokens)
            if params.max_tokens is None and batching.default_max_tokens:
                max_tokens = min(max_tokens, max(batching.default_max_tokens, params.min_tokens))
            for own in choices:
                yield Generation(
                    tokens.copy(),
                    own,
                    self.tokenizer,
                    max_tokens=max_tokens,
                    tier=batching.tier,
                    owner=batching.owner,
                    adapter=adapter,
                    sampler=Sampler(own, tokens, self.sample_kernel, bias),
                    constraint=constraint.copy() if constraint else None,
                    shown_tokens=shown_tokens,
                    starts_text=starts_text,
                )

    def _adapter_number(self, name: str | None) -> int:
        if name is not None and name not in self.adapters:
            remedy = (
                f"Choose from {', '.join(self.adapters)}" if self.adapters else "Open the engine with lora={NAME: PATH}"
            )
            raise OptionError(f"There is no adapter {name[:100]!r}. {remedy}.", field="lora")
        return [None, *self.adapters].index(name)

    def _prompt_tokens(self, prompt: Prompt) -> list[int]:
        tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if isinstance(tokens, list):
            self._reply_limit(len(tokens), 0)  # before looking at each of what may be millions
        if not (tokens := self.check_tokens(tokens, "prompt")):
            raise OptionError("The prompt is empty. Give at least one token.", field="prompt")
        return tokens

    def _reply_limit(self, prompt_tokens: int, asked: int | None) -> int:
        room = self.max_context - prompt_tokens
        if room < (0 if asked == 0 else 1):
            raise _too_long(prompt_tokens, self.max_context, "raise --max-context if the model allows more")
        limit = room if asked is None else min(asked, room)
        cache_room = self.cache_tokens - prompt_tokens + 1  # the last token is never computed
        if cache_room < 1:
            remedy = f"enlarge the KV cache of {self.cache_tokens:,} with --kv-cache-tokens"
            raise _too_long(prompt_tokens, self.cache_tokens + 1, remedy)
        if asked is not None and limit > cache_room:
            raise OptionError(
                f"The prompt's {prompt_tokens:,} tokens and a reply of {limit:,} do not fit the KV "
                f"cache of {self.cache_tokens:,}. Ask for less, or raise --kv-cache-tokens.",
                field="max_tokens",
            )
        return min(limit, cache_room)


def _fitting_adapters(plan: Plan, given: object) -> dict[str, "Adapter"]:
    from precast.runtime.lora.adapter import read_adapters
    from precast.runtime.lora.fit import require_fit

    adapters = read_adapters(given)
    for adapter in adapters.values():
        require_fit(adapter, plan)
    return adapters


def _too_long(prompt_tokens: int, context: int, remedy: str) -> ContextLengthError:
    """Agent frameworks trim their history and try again when they find these words."""
    return ContextLengthError(
        f"The prompt is too long: {prompt_tokens} tokens > {context - 1} maximum. This model's maximum context length "
        f"is {context} tokens, with the reply. Shorten the prompt, or {remedy}.",
        field="prompt",
    )


def _answer_format(params: SamplingParams, given: "AnswerFormat | None") -> "AnswerFormat | None":
    if given or not has_format(params):
        return given
    from precast.runtime.chat.conversation import AnswerFormat

    return AnswerFormat.of(params)


def _tokenizer_files(plan: Plan, chat_template: str | os.PathLike[str] | None) -> dict[str, bytes]:
    """Return the plan's tokenizer files, with a user's chat template in place of all of the model's own."""
    files = plan.tokenizer_files()
    if chat_template is None:
        return files
    from precast.runtime.text.template_file import read_template

    return files | read_template(chat_template)
