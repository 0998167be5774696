"""What a server says while it starts."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay.core.messages import Ready
from kvrelay.system.sizes import format_size

log = logging.getLogger(__name__)

REMIND_EVERY_S = 20.0


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Logs the start, the end, and now and then that it goes on: reading and compiling a large model takes minutes."""
    began, ended = time.monotonic(), threading.Event()

    def remind() -> None:
        while not ended.wait(REMIND_EVERY_S):
            log.info("still loading, after %.0f s", time.monotonic() - began)

    log.info("loading %s", model)
    threading.Thread(target=remind, name="kvrelay-loading", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
    log.info("loaded in %.1f s", time.monotonic() - began)


def summary(model_name: str, url: str, info: Ready) -> str:
    rows = {
        "model": f"{format_size(info.weight_bytes)} of {info.dtype} on {info.device}, context {info.max_seq_len:,}",
        "cache": f"{info.cache_tokens:,} tokens ({format_size(info.cache_bytes)}), blocks of {info.tokens_per_block}",
        "pool": info.pool or "none",
        "lora": ", ".join(info.adapters),
        "with": "; ".join(info.features),
    }
    return "\n".join([f"serving {model_name} at {url}", *(f"  {label:7}{row}" for label, row in rows.items() if row)])
