"""How weights and the KV cache lie in memory."""
