"""How one row's token is to be chosen, as plain data, for a device that samples."""

from enum import IntEnum
from typing import NamedTuple


class RowSampling(NamedTuple):
    """All that `Sampler.sample` would use besides the logits. The default takes the largest logit."""

    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the random number for this token
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int = 0
    alternatives: int = -1  # how many to report beside the token's log-probability, or -1 for not even that
    bias: bytes = b""  # pairs of an int32 token and a float32
    seen: bytes = b""  # pairs of int32: a token that the penalties apply to, and how often the reply has it
    mask: bytes = b""  # a bit for each token, the lowest first, which is set if it is allowed


GREEDY = RowSampling()


class Setting(IntEnum):
    """The 32-bit words that tell a device's kernel of one row. The first nine are `RowSampling`'s."""

    TEMPERATURE = 0
    TOP_P = 1
    MIN_P = 2
    UNIFORM = 3
    REPETITION_PENALTY = 4
    PRESENCE_PENALTY = 5
    FREQUENCY_PENALTY = 6
    TOP_K = 7
    ALTERNATIVES = 8
    BIAS_START = 9  # in words. The lists follow all rows' settings
    BIAS_PAIRS = 10
    SEEN_START = 11
    SEEN_PAIRS = 12
    MASK_START = 13  # or 0 for no mask
    UNSEEN = 14  # the place among the step's tokens of one that `seen` has yet to count, or -1
