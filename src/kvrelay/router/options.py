"""What a router is started with."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from kvrelay.config.settings import SHUTDOWN_TIMEOUT_S
from kvrelay.errors import ConfigError


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterOptions:
    servers: list[str]
    """Those that write the replies: all of them, or the generation servers."""
    context_servers: list[str]
    policy: str
    reply_timeout_s: float
    api_key: str | None
    shutdown_timeout_s: float = SHUTDOWN_TIMEOUT_S


def base_urls(urls: list[str]) -> list[str]:
    """Each once, as routes are appended to it. `HOST:PORT` and an OpenAI client's `.../v1` are taken too."""
    return list(dict.fromkeys(map(_base_url, urls)))


def _base_url(given: str) -> str:
    url = given.strip() if "://" in given else f"http://{given.strip()}"
    if "@" in url:
        raise ConfigError("a server's URL cannot hold a password; the servers get the client's Authorization header")
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        if parts.scheme in ("http", "https") and host and parts.port != 0 and not (parts.query or parts.fragment):
            return parts.geturl().rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise ConfigError(f"a server's URL must be like http://HOST:PORT, not {given!r}")
