"""Draft the next tokens cheaply, so that one step can verify several."""
