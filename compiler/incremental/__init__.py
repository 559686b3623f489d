"""Redo only what has changed: the build cache, freshness and `precast.toml`."""
