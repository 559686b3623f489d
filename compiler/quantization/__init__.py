"""Decide which weights get which format, and the text to calibrate on."""
