"""Find Precast's folder in the user's cache."""

import os
from pathlib import Path

import platformdirs

RECEIVED = "received"  # the plans that a cluster has sent this machine, each a folder


def cache_folder() -> Path:
    """Return `PRECAST_CACHE_DIR`, or else Precast's folder in the user's cache. It may not exist yet."""
    folder = os.environ.get("PRECAST_CACHE_DIR") or platformdirs.user_cache_dir("precast")
    return Path(os.path.expanduser(folder))  # noqa: PTH111  (Path's method raises for a user with no home)
