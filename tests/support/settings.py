"""Settings under which a busy machine cannot change what is cached."""

from kvrelay.config.load import load_settings

WAITING = {"wait_for_pool": True, "load_timeout_ms": 30_000}


def waiting_pool(pool):
    """What `Cluster.start_pool` gave, for an `LLM`, which takes arguments and not `Settings`."""
    section = "folder_store" if pool["pool"].startswith("dir://") else "mooncake_store"
    return pool | {"kv_connector_config": {section: WAITING | pool.get("kv_connector_config", {}).get(section, {})}}


def waiting_settings(model, **given):
    """A pool is waited for, and not raced, unless `given` says otherwise."""
    settings = load_settings(model, **given)
    connector = settings.kv_connector_config
    if connector is None or connector.store is None:
        return settings
    changes = {key: value for key, value in WAITING.items() if key not in connector.store.model_fields_set}
    section = "folder_store" if connector.folder_store else "mooncake_store"
    connector = connector.model_copy(update={section: connector.store.model_copy(update=changes)})
    return settings.model_copy(update={"kv_connector_config": connector})
