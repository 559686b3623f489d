"""Talk to the Hugging Face hub."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from precast.runtime.errors import ModelError

TIMEOUT_SECONDS = 30


def current_commit(name: str, revision: str | None) -> str:
    """Asked of the hub itself. What is cached here could be out of date."""
    with _reaching(name):
        from huggingface_hub import model_info

        return str(model_info(name, revision=revision, timeout=TIMEOUT_SECONDS).sha)


def list_files(name: str, snapshot: Path) -> list[str]:
    """At the commit of a folder from `download`. With no network, only those cached in it."""
    try:
        with _reaching(name):
            from huggingface_hub import model_info

            listed = model_info(name, revision=snapshot.name, timeout=TIMEOUT_SECONDS).siblings
            return [file.rfilename for file in listed or []]
    except ModelError:
        if not (cached := [str(path.relative_to(snapshot)) for path in snapshot.rglob("*")]):
            raise
        return cached


def download(name: str, revision: str | None, patterns: list[str], *, progress: bool) -> Path:
    """The folder of the files that match. With no network, those cached here are used."""
    with _reaching(name):
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

        if silence := not (progress and sys.stderr.isatty()) and not are_progress_bars_disabled():
            disable_progress_bars()
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
        finally:
            if silence:
                enable_progress_bars()


@contextmanager
def _reaching(name: str) -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        raise ModelError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except Exception as error:  # the client raises its own errors, its HTTP library's and OSError
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise ModelError(
            f"{name} is not on disk, and could not be had from the hub: {cause}. "
            "Check the name, the revision, the network and the free space."
        ) from error
