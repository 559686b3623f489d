"""The plan format: its manifest and report, and opening and checking a plan."""
