"""Find the MODEL that a user named, and its files."""
