"""Turn texts into embeddings."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from precast.cli import arguments
from precast.cli.parsing import at_most_one

if TYPE_CHECKING:
    from precast.runtime.batch.text_file import ListedText
    from precast.runtime.pooler import Rows, TextBatch

BATCH_TEXTS = 512  # whose tokens are held at once
_OWN_FIELDS = ("line", "embedding")


def command(
    model: Annotated[str, Argument(metavar="PLAN|MODEL", help="A plan, or a model to compile first.")],
    texts: Annotated[list[str] | None, Argument(metavar="TEXT...", help="Or give --input.")] = None,
    input_file: Annotated[
        str | None, Option("--input", metavar="FILE", help="Texts, one a line, or as JSON Lines, JSON, CSV or TSV.")
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write a .npy file, rather than print JSON Lines.")
    ] = None,
    prompt_name: Annotated[
        str | None, Option(metavar="NAME", help="Put this one of the model's prompts before each text.")
    ] = None,
    dimensions: Annotated[int | None, Option(metavar="N", help="Keep only the first N numbers.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut a text that is too long, rather than fail.")] = False,
    quant: arguments.Quant = None,
    target: Annotated[str | None, Option(metavar="NAME", help="By default, the fastest that can run.")] = None,
    threads: Annotated[int | None, Option(metavar="N", help="By default, the physical cores available.")] = None,
) -> None:
    import numpy as np

    from precast.cli.plans import plan_for
    from precast.runtime import OptionError
    from precast.runtime.batch.text_file import ListedText, read_texts
    from precast.runtime.engine_client import EngineOptions
    from precast.runtime.engine_core import EngineCore
    from precast.runtime.pooler import Pooler
    from precast.runtime.progress_bar import progress_bar

    at_most_one({"TEXT": texts, "--input": input_file})
    if not texts and input_file is None:
        raise OptionError("There is nothing to embed. Give some TEXT, or --input.")
    if output and (output.suffix != ".npy" or output.is_dir() or not output.parent.is_dir()):
        raise OptionError(f"Cannot write {output}. Name a .npy file in a folder that exists, or redirect with >.")
    listed = (
        [ListedText(i, f"Text {i}", text) for i, text in enumerate(texts, 1)] if texts else read_texts(str(input_file))
    )
    with contextlib.closing(EngineCore(plan_for(model, quant), EngineOptions(target=target, threads=threads))) as core:

        def prepare(some: "list[ListedText]") -> "TextBatch":
            pooler = Pooler(core, truncate, places=[x.place for x in some])
            return pooler.embed([x.text for x in some], prompt_name, dimensions)

        # Tokenizing twice costs little, and a text that is too long is then found before hours are spent.
        tokens = sum(batch.num_tokens for _, batch in _batches(listed, prepare))
        started = time.monotonic()
        kept = []
        with progress_bar("Embedding", len(listed), visible=bool(output) or not sys.stdout.isatty()) as bar:
            for some, batch in _batches(listed, prepare):
                core.run_all(batch.generations)
                if output:
                    kept.append(batch.embeddings(dimensions))
                else:
                    _print_records(some, batch.embeddings(dimensions))
                bar.update(len(some))
        seconds = time.monotonic() - started
    if output:
        np.save(output, np.concatenate(kept))
    if input_file:
        print(f"{len(listed):,} texts of {tokens:,} tokens, at {len(listed) / seconds:,.1f} a second.", file=sys.stderr)


def _batches(
    listed: "list[ListedText]", prepare: "Callable[[list[ListedText]], TextBatch]"
) -> "Iterator[tuple[list[ListedText], TextBatch]]":
    for start in range(0, len(listed), BATCH_TEXTS):
        some = listed[start : start + BATCH_TEXTS]
        yield some, prepare(some)


def _print_records(listed: "list[ListedText]", rows: "Rows") -> None:
    """Print a line for each text. A field of the user's that has one of our names gets `input_`."""
    for text, row in zip(listed, rows, strict=True):
        carried = {f"input_{name}" if name in _OWN_FIELDS else name: value for name, value in text.carried.items()}
        print(json.dumps({"line": text.line, **carried, "embedding": row.tolist()}))
