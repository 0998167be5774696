"""Errors whose message is written for the user, and is shown without a traceback."""

from typing import Self


class KvRelayError(Exception):
    """The base of every error that kvrelay raises on purpose."""


class ConfigError(KvRelayError, ValueError):
    """A setting, model or connector that the server cannot start with."""


class RequestError(KvRelayError, ValueError):
    """A request that cannot be served as written. `field` names the part at fault."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(RequestError):
    """A prompt and its reply that do not fit. An agent answers this by shortening its conversation."""

    OPENING = "This model's maximum context length is"

    @classmethod
    def of(cls, field: str, limit: int, what: str) -> Self:
        """litellm looks for the opening words, and LangChain for "prompt is too long" if a gateway drops the code."""
        return cls(field, f"{cls.OPENING} {limit} tokens, so the prompt is too long: {what}")


class OverloadedError(KvRelayError):
    """The queue is full. The same request may pass later."""


class EngineError(KvRelayError):
    """The engine stopped, or gave up on a request."""
