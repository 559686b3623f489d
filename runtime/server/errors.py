"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from precast.runtime.errors import EngineError, OptionError, PrecastError


class HttpError(PrecastError):
    """A refusal with a status of its own."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and body for an error. Only Precast's own errors show their message."""
    status = error.status if isinstance(error, HttpError) else 400 if isinstance(error, OptionError) else 500
    message = str(error) if isinstance(error, PrecastError) else "The server failed. Its log has the cause."
    fields = {
        "message": message.encode(errors="backslashreplace").decode(),
        "type": "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error",
        "param": error.field if isinstance(error, OptionError) else None,
        "code": error.code
        if isinstance(error, HttpError)
        else "engine_error"
        if isinstance(error, EngineError)
        else None,
    }
    return status, {"error": fields}


def error_response(error: Exception) -> JSONResponse:
    """The whole reply for an error."""
    status, body = describe_error(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return JSONResponse(body, status, headers)
