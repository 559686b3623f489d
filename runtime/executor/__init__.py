"""Run a step on a device."""
