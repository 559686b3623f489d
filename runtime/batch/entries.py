"""What the readers of JSON and of tables give: a file's entries, each with its place."""

import re
from dataclasses import dataclass
from typing import Any

NOT_TEXT = "is not UTF-8 text. Save the file as UTF-8 (in a spreadsheet, as CSV UTF-8)."


@dataclass(frozen=True)
class Entry:
    """A line, a table's row or an array's item. One that cannot be read has a `problem`, and spoils no other."""

    number: int  # the line that it starts on, or an item's position, from 1
    value: Any = None
    problem: str | None = None  # completes a sentence whose subject is the entry
    unit: str = "line"


def fold_name(name: str) -> str:
    """Return the same key for a field's name however it is spelled: `max_tokens`, `Max Tokens` or `maxTokens`."""
    return re.sub(r"[\s_\-\ufeff]", "", name).casefold()
