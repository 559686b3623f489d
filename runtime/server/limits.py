"""What a client may cost the server. docs/limits.md lists each of these."""

from precast.runtime.api.limits import MAX_PROMPT_TOKENS

# Connections
HEADER_SECONDS = 10.0
BODY_SECONDS = 30.0  # from a request's first byte to its last
UNREAD_SECONDS = 30.0  # for which a client may take none of the bytes that wait for it
KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none reuses a closing connection
MAX_CONNECTIONS = 4096
MAX_BUFFERED_BYTES = 128 << 20  # of half-sent requests and unread replies, over all connections

# One request
MAX_BODY_BYTES = 4 << 20
MAX_MARKDOWN_CHARACTERS = 100_000  # that the chat page has rendered at once
MAX_STREAM_BACKLOG = 1 << 16  # tokens and log-probabilities that a stream's client has yet to take

# All open requests together
LARGE_BODY_BYTES = 64 << 10
MAX_LARGE_BODIES_BYTES = 64 << 20
MAX_QUEUED_PROMPT_TOKENS = MAX_PROMPT_TOKENS  # so that an idle server has room for any request that is allowed
MAX_HELD_OUTPUT = 1 << 20  # tokens and log-probabilities that wait to be sent
