"""Conversations, and replies in each model's own format: prompt, grammar and parser, all learned from its template."""
