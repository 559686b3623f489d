"""Where builds keep what is worth keeping between them."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`PRECAST_CACHE_DIR`, or a folder in the user's cache. It may not exist yet."""
    user = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("PRECAST_CACHE_DIR") or f"{user}/precast"))  # noqa: PTH111
