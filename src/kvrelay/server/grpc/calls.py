"""What every call needs: errors as statuses, a deadline on writes, and a line in the access log."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager

from grpc import StatusCode
from grpc.aio import ServicerContext

from kvrelay.errors import KvRelayError, OverloadedError, RequestError
from kvrelay.frontend.adapters import AdapterExists, AdapterMissing, LoadingIsOff
from kvrelay.web.exchange import Report, exchanging
from kvrelay.web.responder import WRITE_TIMEOUT_S

MAX_DETAILS_CHARS = 600
"""A status travels percent-encoded in a header, and clients drop those over 8 KiB."""


class StatusError(KvRelayError):
    """An error that only gRPC has a word for."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


async def write(context: ServicerContext, message: object) -> None:
    try:
        async with asyncio.timeout(WRITE_TIMEOUT_S):
            await context.write(message)
    except TimeoutError:
        raise StatusError(StatusCode.RESOURCE_EXHAUSTED, f"the client read nothing for {WRITE_TIMEOUT_S} s") from None


@asynccontextmanager
async def errors_as_status(context: ServicerContext, field_names: Mapping[str, str] = {}) -> AsyncIterator[None]:
    """`field_names` has what the protocol calls the fields that errors name."""
    try:
        yield
    except KvRelayError as error:
        field = field_names.get(error.field, error.field) if isinstance(error, RequestError) else ""
        details = f"{field}: {error}" if field else str(error)
        await context.abort(_code_of(error), details[:MAX_DETAILS_CHARS])


@contextmanager
def reporting(request_id: str, context: ServicerContext, reports: Sequence[Report]) -> Iterator[None]:
    """For a call of `Generate`."""
    with exchanging(request_id, context.peer(), dict(context.invocation_metadata()), reports) as exchange:
        exchange.method, exchange.route, exchange.status = "gRPC", "Generate", StatusCode.CANCELLED.name
        try:
            yield
        except Exception as error:
            exchange.status = _code_of(error).name
            raise
        exchange.status = StatusCode.OK.name


def _code_of(error: Exception) -> StatusCode:
    match error:
        case StatusError():
            return error.code
        case LoadingIsOff():
            return StatusCode.FAILED_PRECONDITION
        case AdapterExists():
            return StatusCode.ALREADY_EXISTS
        case AdapterMissing():
            return StatusCode.NOT_FOUND
        case RequestError():
            return StatusCode.INVALID_ARGUMENT
        case OverloadedError():
            return StatusCode.RESOURCE_EXHAUSTED
        case KvRelayError():
            return StatusCode.UNAVAILABLE
    return StatusCode.UNKNOWN
