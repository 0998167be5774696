"""The HTTP status of each error. `apis.py` gives it the shape that a client expects."""

from starlette.exceptions import HTTPException

from kvrelay.errors import ContextLengthError, KvRelayError, OverloadedError, RequestError

UNKNOWN_CONVERSATION = "conversation_not_found"
"""The code on which a router asks its other servers."""


class HttpError(KvRelayError):
    """A refusal that only HTTP has a word for."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


class StoppingError(KvRelayError):
    """Another server may take the request."""


def as_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case ContextLengthError():
            return HttpError(400, str(error), param=error.field, code="context_length_exceeded")
        case StoppingError():
            return HttpError(503, str(error), code="shutting_down")
        case RequestError():
            return HttpError(400, str(error), param=error.field or None)
        case OverloadedError():
            return HttpError(503, str(error), code="overloaded")
        case KvRelayError():
            return HttpError(500, str(error))
        case HTTPException():
            return HttpError(error.status_code, error.detail)
    return HttpError(500, "internal error; the server's log has the details")
