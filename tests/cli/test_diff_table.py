"""What `precast diff` prints of two plans' figures."""

from pathlib import Path

import pytest

from precast.cli.diff import _print_rows
from precast.compiler.plan.diff import Row


@pytest.mark.parametrize(("text", "is_compared"), [("Opticks", True), ("the built-in text", False)])
def test_quality_has_a_change_only_if_it_was_measured_on_one_text(capsys, text, is_compared):
    rows = [Row("size", "MiB", 100, 150), Row("quality", "kld", 0.1, 0.2), Row("quality", "text", "Opticks", text)]
    _print_rows(rows, Path("old"), Path("new"), markdown=True)
    printed = capsys.readouterr().out
    assert "+50.0%" in printed and ("+100.0%" in printed) == is_compared
