"""The pool inside vLLM. Only vLLM imports the modules of this package."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvrelay.vllm.connector import KvRelayConnector

__all__ = ["KvRelayConnector", "register"]


def register() -> None:
    """vLLM's plug-in entry point, which it calls in each of its processes, whether or not the connector is used."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector("KvRelayConnector", __name__, "KvRelayConnector")


def __getattr__(name: str) -> Any:
    if name != "KvRelayConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvrelay.vllm.connector import KvRelayConnector

    return KvRelayConnector
