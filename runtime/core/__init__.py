"""The engine's loop, its scheduler and its cache managers."""
