"""What one request may ask for. docs/limits.md lists each of these."""

MAX_N = 64
MAX_SEQUENCES = 256  # prompts times n
MAX_PROMPT_TOKENS = 1 << 22  # over all of its sequences
MAX_STOPS = 32
MAX_STOP_LENGTH = 1024
MAX_REPLY_LOGPROBS = 1 << 18  # that are sent in one piece: an unstreamed reply's, or an echoed prompt's
