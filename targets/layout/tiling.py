"""Integer arithmetic for cutting tensors into tiles."""

from typing import Any, TypeVar

Size = TypeVar("Size")
"""A Python int, or a TIR expression for a size that is known only when the kernel runs."""


def ceil_div(value: Size, divisor: Any) -> Size:
    """Divide by a positive number, rounding up."""
    quotient: Size = (value + divisor - 1) // divisor
    return quotient


def round_up(value: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is not below `value`."""
    return ceil_div(value, multiple) * multiple


def largest_divisor(number: int, at_most: int) -> int:
    """Return the largest tile size, from 1 to `at_most`, that cuts `number` into equal tiles."""
    return max(divisor for divisor in range(1, max(at_most, 1) + 1) if number % divisor == 0)
