"""Run a plan on the CPU."""
