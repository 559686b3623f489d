"""The one family of exceptions that Precast raises. Each message gives the cause and the remedy."""


class PrecastError(Exception):
    """The base of every error that Precast raises on purpose."""


class ModelError(PrecastError):
    """A checkpoint or ONNX model is missing, damaged or unsupported."""


class PlanError(PrecastError):
    """A plan is missing, damaged, cannot run on this machine, or cannot be written."""


class OptionError(PrecastError, ValueError):
    """An argument, a prompt or a sampling parameter is not acceptable."""

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(OptionError):
    """A prompt is longer than the context or the KV cache can hold."""


class EngineError(PrecastError):
    """The engine is closed, or failed while it ran a request."""
