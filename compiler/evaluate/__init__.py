"""Measure what a plan has lost against the model that it was built from."""
