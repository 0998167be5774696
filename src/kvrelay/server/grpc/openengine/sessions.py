"""A KV session is a hand-off, and its id is the ticket."""

from grpc import StatusCode
from openengine.v1 import kv_pb2 as pb

from kvrelay.errors import RequestError
from kvrelay.server.fields import MAX_TICKET_CHARS
from kvrelay.server.grpc.calls import StatusError
from kvrelay.server.grpc.served import Served

_BACKEND = "kvrelay"


def connector_info(served: Served) -> pb.KvConnectorInfo:
    if not (config := served.settings.cache_transceiver_config):
        return pb.KvConnectorInfo(enabled=False)
    return pb.KvConnectorInfo(
        enabled=True,
        transfer_backend=_BACKEND,
        supported_protocols=[config.protocol],
        supports_remote_prefill=True,
        supports_decode_pull=True,
        supports_abort_cleanup=True,
        schema_version=1,
    )


def session_of(ticket: str) -> pb.KvSessionRef:
    return pb.KvSessionRef(session_id=ticket, transfer_backend=_BACKEND)


def ticket_of(session: pb.KvSessionRef, served: Served) -> str:
    """The engine checks its signature."""
    if not served.settings.cache_transceiver_config:
        raise StatusError(StatusCode.FAILED_PRECONDITION, "kv.session: it needs cache_transceiver_config")
    if session.transfer_backend != _BACKEND or session.dp_rank or not 0 < len(session.session_id) <= MAX_TICKET_CHARS:
        raise RequestError("kv.session", "it must be as a kvrelay server gave it in PrefillReady")
    return str(session.session_id)
