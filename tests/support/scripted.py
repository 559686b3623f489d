"""Make the tiny model say what a test wants, through the real sampler, grammar and parser.

A message that holds `say(text)` gets that reply, as far as the request's grammar allows it. The last one in the prompt
counts, so a tool's result can script the answer that follows it.
"""

import re
import sys
from pathlib import Path

import numpy as np

from precast.runtime.core.generation import Generation

END = 257
COMMAND = (
    sys.executable,
    "-c",
    f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import scripted; from precast.cli.main import main; "
    "scripted.install(setattr); sys.exit(main())",
)


def say(text):
    return f"say:{text.encode().hex()};"


def call(name, arguments):
    """In the notation of the `hermes` template."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def install(patch):
    real = Generation.advance

    def advance(self, position, logits):
        tokens, start = self.request.tokens, self.num_prompt_tokens
        scripts = re.findall(rb"say:([0-9a-f]*);", bytes(token % 256 for token in tokens[:start]))
        if scripts and position == len(tokens) - 1:
            wanted = [*bytes.fromhex(scripts[-1].decode()), END]
            logits = logits.copy()
            logits[wanted[min(len(tokens) - start, len(wanted) - 1)]] = np.float32(1000)
        return real(self, position, logits)

    patch(Generation, "advance", advance)
