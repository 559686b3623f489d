"""Choose tokens on the GPU (`targets/gpu/sample.py`), so that 16 bytes a row come back in place of its logits."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from precast.runtime.executor.gpu.device import Device, Staging
from precast.runtime.executor.interface import Row
from precast.runtime.executor.native import Library
from precast.runtime.executor.step import Step
from precast.runtime.params import MAX_LOGPROBS
from precast.runtime.plan.manifest import TensorType
from precast.runtime.plan.memory_needs import sampling_words
from precast.runtime.results import TokenLogprob
from precast.runtime.sampling.row_sampling import GREEDY, RowSampling, Setting

SETTINGS = struct.Struct(f"{Setting.TOP_K:d}f{len(Setting) - Setting.TOP_K}i")
NO_LISTS = (0, 0, 0, 0, 0, -1)  # the settings from BIAS_START on
GREEDY_SETTINGS = SETTINGS.pack(*GREEDY[: Setting.BIAS_START], *NO_LISTS)
BLANK_PAIR = struct.pack("2i", -1, 0)

Choices = Sequence[RowSampling | None]
"""How the device chooses each row's token. None leaves the row's logits as they are, for the host."""


class Results:
    """Pinned memory for what one step's sampling returns."""

    def __init__(self, device: Device, max_rows: int, vocab_size: int) -> None:
        self.chosen = device.pinned((max_rows, 4), "int32")
        self.top = device.pinned((max_rows, MAX_LOGPROBS, 2), "int32")
        self._vocab_size = vocab_size

    def rows(self, choices: Choices) -> list[Row]:
        """Return each row's token, with its log-probabilities if they were asked for."""
        rows: list[Row] = self.chosen[: len(choices), 0].tolist()
        for number, choice in enumerate(choices):
            if rows[number] == self._vocab_size:  # the host's sampler is left to refuse it, as it would on a CPU
                rows[number] = np.full(self._vocab_size, np.nan, np.float32)
            elif choice and choice.alternatives >= 0:
                rows[number] = self._with_logprobs(number, choice.alternatives)
        return rows

    def _with_logprobs(self, row: int, alternatives: int) -> TokenLogprob:
        logit, peak, total = self.chosen[row, 1:].view(np.float32).tolist()
        normalizer = peak + math.log(total)
        listed = self.top[row, :alternatives]
        pairs = zip(listed[:, 0].tolist(), listed.view(np.float32)[:, 1].tolist(), strict=True)
        top = {token: own - normalizer for token, own in pairs if token < self._vocab_size}
        return TokenLogprob(token_id=int(self.chosen[row, 0]), logprob=logit - normalizer, top=top)


class DeviceSampler:
    """Queues a library's `sample` and `feed` kernels, for up to `max_rows` rows."""

    def __init__(self, device: Device, library: Library, max_rows: int, vocab_size: int) -> None:
        self._device = device
        self._sample = library.module.get_function("sample", True)
        self._feed = library.module.get_function("feed", True)
        self._max_rows = max_rows
        self.max_bytes = 4 * sampling_words(max_rows, vocab_size)  # that one step uploads
        self._requests = device.allocate(self.max_bytes)
        self._chosen = device.allocate(self._chosen_type(max_rows).nbytes)
        self._top = device.allocate(self._top_type(max_rows).nbytes)

    def feed(self, tokens: Any) -> None:
        """Fill in the step's tokens that stand for what the last step chose."""
        self._feed(tokens, self._device.tensor(self._chosen, self._chosen_type(self._max_rows)))

    def sample(self, step: Step, logits: Any, tokens: Any, staging: Staging, results: Results) -> Choices:
        """Queue the choice of a token from each row of `logits`, and the copy of those into `results`."""
        device = self._device
        requests, choices = self._pack(step)
        rows = len(choices)
        if any(choices):
            staging.upload(self._requests, requests)
            self._sample(
                logits,
                device.tensor(self._requests, TensorType((self.max_bytes // 4,), "int32")),
                tokens,
                device.tensor(self._chosen, self._chosen_type(rows)),
                device.tensor(self._top, self._top_type(rows)),
            )
            device.download(results.chosen[:rows], self._chosen)
            if listing := [i for i, choice in enumerate(choices) if choice and choice.alternatives > 0]:
                first = listing[0]
                device.download(results.top[first : listing[-1] + 1], self._top + first * results.top[0].nbytes)
        return choices

    def _pack(self, step: Step) -> tuple[bytes, Choices]:
        """Return the kernel's `requests`. A row whose lists do not fit is left to the host."""
        settings = []
        lists = []
        choices: list[RowSampling | None] = []
        end = SETTINGS.size * sum(segment.num_logits for segment in step)
        num_tokens = 0
        for segment in step:
            num_tokens += len(segment.tokens)
            if not segment.samplings:
                settings += [GREEDY_SETTINGS] * segment.num_logits
                choices += [None if segment.needs_logits else GREEDY] * segment.num_logits
            for row in segment.samplings:
                is_penalized = row.repetition_penalty != 1 or row.presence_penalty or row.frequency_penalty
                unseen = num_tokens - 1 if is_penalized and segment.tokens[-1] < 0 else -1
                seen = row.seen + BLANK_PAIR if unseen >= 0 else row.seen
                mask = row.mask + bytes(-len(row.mask) % 4)
                seen_start = end + len(row.bias)
                mask_start = seen_start + len(seen)
                if mask_start + len(mask) > self.max_bytes:
                    settings.append(GREEDY_SETTINGS)
                    choices.append(None)
                    continue
                places = (end // 4, len(row.bias) // 8, seen_start // 4, len(seen) // 8, mask_start // 4 if mask else 0)
                settings.append(SETTINGS.pack(*row[: Setting.BIAS_START], *places, unseen))
                lists += [row.bias, seen, mask]
                choices.append(row)
                end = mask_start + len(mask)
        return b"".join(settings + lists), choices

    @staticmethod
    def _chosen_type(rows: int) -> TensorType:
        return TensorType((rows, 4), "int32")

    @staticmethod
    def _top_type(rows: int) -> TensorType:
        return TensorType((rows, MAX_LOGPROBS, 2), "int32")
