"""Check the learned reply format of each real chat template in a folder.

    python benchmarks/templates.py FOLDER_OF_JINJA_FILES

Each template renders varied calls and reasoning. The grammar must accept that text, with the markers as plain text,
as added tokens and as control tokens, and the parser must read it back the same however it is cut.
An agent's second prompt must show its call and the result, and begin with nine tenths of its first.
"""

import argparse
import contextlib
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from round_trips import Model, byte_tokenizer

from precast.runtime.errors import PrecastError


def check(source: str, replies: int) -> tuple[str, str]:
    """Return a template's outcome, and the reason for it."""
    try:
        for markers in ("text", "added", "control"):
            model = Model(*byte_tokenizer(source, markers))
            if model.format.problem:
                with contextlib.suppress(PrecastError):  # it may refuse a conversation without tools too
                    model.check(replies)  # the fallback must not misread it either
                return "reported", model.format.problem
            model.check(replies)
        shared = model.shared_prefix()
        assert shared >= 0.9, f"an agent's second prompt begins with only {shared:.0%} of its first"
    except (AssertionError, PrecastError, ValueError) as error:
        return "FAILED", f"with markers as {markers}, " + re.sub(r"\s+", " ", str(error))[:700]
    if model.format.origin == "fallback":
        return "no tools", f"the fallback passes, {shared:.1%} of the prompt reused"
    arguments = model.format.summary()["arguments"]
    return "passed", f"{arguments} arguments, from the {model.format.origin}, {shared:.1%} of the prompt reused"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--replies", type=int, default=40, help="for each template (default: %(default)s)")
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    for path in sorted(arguments.folder.glob("*.jinja")):
        outcome, reason = check(path.read_text(encoding="utf-8"), arguments.replies)
        outcomes[outcome] += 1
        print(f"{outcome:9}{path.stem}: {reason}", flush=True)
    with_tools = outcomes.total() - outcomes["no tools"]
    print(f"{outcomes['passed']} of {with_tools} templates with tools pass, and {outcomes['reported']} are reported.")
    return int(outcomes["FAILED"] > 0 or outcomes["passed"] < 0.9 * with_tools)


if __name__ == "__main__":
    sys.exit(main())
