"""The status of an error, and its body in OpenAI's shape."""

from typing import Any

from precast.runtime.errors import ContextLengthError, EngineError, OptionError, PrecastError


class HttpError(PrecastError):
    """A refusal with a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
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


def _code(error: Exception) -> str | None:
    if isinstance(error, HttpError):
        return error.code
    if isinstance(error, ContextLengthError):
        return "context_length_exceeded"
    return "engine_error" if isinstance(error, EngineError) else None
