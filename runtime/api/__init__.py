"""The HTTP APIs as adapters: each reads a body into requests, and writes their pieces as its own JSON."""
