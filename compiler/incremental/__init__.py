"""Redo only what has changed: freshness, the choice of what to rebuild, and `precast.toml`."""
