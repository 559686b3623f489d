"""The settings that decide how the matmul and attention cut up their work. None changes what they compute."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiles:
    """Each size is an upper bound: a kernel takes less where its format or its shape leaves no room for it."""

    blocks: int = 264  # work is split until there are over half as many blocks, so this is two for each multiprocessor
    stages: int = 3  # of the matmul's pipeline, where copies are asynchronous
    depth: int = 4  # a stage's inputs, in blocks of 64. A power of two

    decode_tokens: tuple[int, ...] = (16, 64)  # a step takes the first of these tiles that holds it. Multiples of 16
    decode_waves: int = 4  # each has one panel of outputs and all the tile's tokens

    prefill_tokens: int = 128  # the tile of any larger step
    prefill_token_waves: int = 2  # how many waves share out its tokens
    prefill_output_waves: int = 2  # and its outputs
    prefill_panels: int = 2  # of each wave

    attention_pages: int = 2  # in a stage
    attention_stages: int = 3
    attention_split_pages: int = 8  # a sequence is not split into pieces of fewer pages
