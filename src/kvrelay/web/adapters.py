"""What servers and the router agree on about the routes for adapters."""

LOAD_ROUTE, UNLOAD_ROUTE = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
LOADING_IS_OFF = "lora_loading_disabled"
"""The code of a 404 that does not mean that the adapter is absent."""
