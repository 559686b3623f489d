"""The status of an error, and its body in OpenAI's shape or Anthropic's."""

from typing import Any

from precast.runtime.errors import ContextLengthError, EngineError, OptionError, PrecastError

ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
}


class HttpError(PrecastError):
    """A refusal with a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class NotStoredError(OptionError):
    """A request refers to a response, or to one of its items, that is not in its API key's store."""

    def __init__(self, subject: str, field: str, code: str) -> None:
        super().__init__(
            f"{subject} was not found: it was not stored, was deleted, or has made room for newer ones. "
            "Send the whole conversation as input.",
            field=field,
        )
        self.code = code


def status_of(error: Exception) -> int:
    """Return the HTTP status for an error."""
    return error.status if isinstance(error, HttpError) else 400 if isinstance(error, OptionError) else 500


def message_of(error: Exception) -> str:
    """Return what a client is told. Only Precast's own errors show their message."""
    message = str(error) if isinstance(error, PrecastError) else "The server failed. Its log has the cause."
    return message.encode(errors="backslashreplace").decode()


def openai_error(error: Exception) -> dict[str, Any]:
    """Return an error's body as OpenAI's clients read it."""
    status = status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    param = error.field if isinstance(error, OptionError) else None
    return {"error": {"message": message_of(error), "type": kind, "param": param, "code": _code(error)}}


def anthropic_error(error: Exception) -> dict[str, Any]:
    """Return an error's body as Anthropic's clients read it."""
    kind = ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")
    cause: dict[str, Any] = {"type": kind, "message": message_of(error)}
    if isinstance(error, OptionError) and error.field == "thread":  # on this, the client sends whole histories instead
        cause["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": cause}


def _code(error: Exception) -> str | None:
    if isinstance(error, HttpError | NotStoredError):
        return error.code
    if isinstance(error, ContextLengthError):
        return "context_length_exceeded"
    return "engine_error" if isinstance(error, EngineError) else None
