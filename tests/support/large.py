"""The tests that run only with PRECAST_LARGE_TESTS=1: large downloads, and repeats of a check on one more case."""

import os

import pytest

LARGE = bool(os.environ.get("PRECAST_LARGE_TESTS"))
large_only = pytest.mark.skipif(not LARGE, reason="set PRECAST_LARGE_TESTS=1")


def by_default(usual, everything):
    """The cases to run. `usual` has one of each kind."""
    return list(everything if LARGE else usual)
