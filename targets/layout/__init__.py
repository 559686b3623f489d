"""How weights lie in memory, and how kernels load them."""
