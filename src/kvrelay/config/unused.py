"""Settings that are harmless, but do nothing beside the others. Files are shared between servers, so they pass."""

from collections.abc import Iterator

from kvrelay.config.settings import Settings


def unused_settings(settings: Settings) -> Iterator[str]:
    """A sentence for each."""
    cache = settings.kv_cache_config
    reuse = cache.block_reuse_config
    if settings.enable_attention_dp and settings.tensor_parallel_size == 1:
        yield "enable_attention_dp has no effect, since tensor_parallel_size is 1"
    if cache.disk_cache_path and not cache.disk_cache_size:
        yield "disk_cache_path has no effect, since disk_cache_size is 0"
    if reuse.max_num_turns > 1 and reuse.policy != "per_conversation":
        yield f"max_num_turns has no effect, since the policy is {reuse.policy} and not per_conversation"
    if reuse.policy != "all_reusable" and not cache.enable_block_reuse:
        yield "block_reuse_config has no effect, since enable_block_reuse is false"
