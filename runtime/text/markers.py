"""The markers that give a reply its structure, and a way to put them in a message."""

import os

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
MARKERS = (THINK_OPEN, THINK_CLOSE, "<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]")
"""These stay in a reply's text even where they are control tokens."""

FENCE = os.urandom(16).hex()
"""It is removed before a template sees a message, so no client can learn it."""


def trusted(markup: str) -> str:
    """Fence markup that Precast itself writes into a message, so that `encode_chat` reads its control tokens."""
    return f"{FENCE}{markup}{FENCE}"
