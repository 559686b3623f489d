"""What one request may ask for, and what is kept after it. docs/limits.md lists each of these."""

MAX_DEPTH = 128  # of one field's JSON. Python's own limit depends on the caller, so it fails in unforeseen places
MAX_N = 64
MAX_SEQUENCES = 256  # prompts times n
MAX_TEXTS = 2048  # to embed, rerank or classify
MAX_PROMPT_TOKENS = 1 << 22  # over all of its sequences
MAX_STOPS = 32
MAX_STOP_LENGTH = 1024
MAX_REPLY_LOGPROBS = 1 << 18  # that are sent in one piece: an unstreamed reply's, or an echoed prompt's
MAX_RECALLED_BYTES = 16 << 20  # of stored responses, by previous_response_id and item references together

# The store of responses, over all API keys
MAX_STORED_RESPONSES = 10_000
MAX_STORED_BYTES = 128 << 20
