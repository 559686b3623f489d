"""Draft the tokens that a sequence went on with where its last tokens occurred before."""

import sys
from collections.abc import Iterator
from itertools import count

from precast.runtime.speculation.acceptance import DraftKind

MAX_NGRAM = 16
_LENGTHS = (1, 2, 3, 4, 6, 10, MAX_NGRAM)  # matches from each of these to the next are of one kind
_KINDS = {
    length: DraftKind("ngram", max(low / (low + 3) for low in _LENGTHS if low <= length))
    for length in range(1, MAX_NGRAM + 1)
}


class NgramLookup:
    """Follows one growing list of tokens. It spells each as a character, so that searching is `str.rfind`."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = ""

    def propose(self) -> Iterator[tuple[int, DraftKind]]:
        """Yield what followed the latest of the longest matches, without end, or nothing if there is no match."""
        tokens = self._tokens
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
        text = self._text
        length = 0  # of the longest match so far
        end = len(tokens) - 1  # of that match, which is where the draft tokens start
        while length < MAX_NGRAM and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        if length:
            for ahead in count():  # a match that runs into the sequence's end is a cycle
                yield tokens[end + ahead % (len(tokens) - end)], _KINDS[min(length + ahead, MAX_NGRAM)]
