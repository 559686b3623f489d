"""Talk to the Hugging Face hub."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from precast.runtime.errors import ModelError

TIMEOUT_SECONDS = 30
ADDRESS = re.compile(r"\w+://.*|[\w-]+(\.\w+)+/[^/]+/.+")  # with a scheme, or else a host before owner/name


class HubError(ModelError):
    """The hub could not be reached, or would not answer for a repository."""


def from_address(model: str, revision: str | None) -> tuple[str, str | None]:
    """Return the hub name and revision that a pasted address stands for, or anything else as it is."""
    if not ADDRESS.fullmatch(model) or Path(model).exists():
        return model, revision
    from huggingface_hub import parse_hf_uri

    address, tag = tagged.groups() if (tagged := re.fullmatch(r"([^?#]+):([\w.-]+)", model)) else (model, "")
    try:
        page = parse_hf_uri(address)
    except ValueError:
        return model, revision
    tag = page.path_in_repo if page.path_in_repo.endswith(".gguf") else tag
    if page.type != "model" or ("/" in page.path_in_repo and not tag) or ("/tree/" in address and page.path_in_repo):
        raise ModelError(
            f"{model} is not the page of a model or of a GGUF file. For a model in a folder of a repository, "
            f"fetch it with `hf download {page.id} --local-dir FOLDER`, and name that folder."
        )
    return f"{page.id}:{tag}" if tag else page.id, revision or page.revision


def current_commit(name: str, revision: str | None) -> str:
    """Return the commit that a revision points to, from the hub itself, since a cached answer could be stale."""
    with _reaching(name):
        from huggingface_hub import model_info

        return str(model_info(name, revision=revision, timeout=TIMEOUT_SECONDS).sha)


def list_files(name: str, snapshot: Path) -> list[str]:
    """Return a repository's files at the commit of a folder from `download`. Offline, return those cached there."""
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
    """Download the files that match, and return their folder. Offline, those cached here are used."""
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
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield
    except GatedRepoError as error:
        raise HubError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except RepositoryNotFoundError as error:  # the hub answers the same for one that is private
        raise HubError(
            f"{name} is not on disk, and the hub has no such model that you may read. Check the name. "
            "If it is private, log in with `hf auth login`, or set HF_TOKEN."
        ) from error
    except Exception as error:  # the client raises its own errors, its HTTP library's and OSError
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise HubError(
            f"{name} is not on disk, and could not be had from the hub: {cause}. "
            "Check the name, the revision, the network and the free space."
        ) from error
