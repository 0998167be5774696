"""The master's HTTP port, which alone can list keys and segments."""

import httpx
from pydantic import BaseModel

from kvrelay.pool.stores.base import StoreError
from kvrelay.pool.stores.mooncake.ledger import Count


class LiveSegment(BaseModel, frozen=True):
    """In the master's own words."""

    segment_name: str
    allocator_used_bytes: Count
    allocator_capacity_bytes: Count


class _Detail(BaseModel):
    segments: list[LiveSegment] = []


class MasterHttp:
    def __init__(self, master_address: str, host: str | None, port: int, timeout: float) -> None:
        """With no `host`, the port is on the master's own address."""
        self._host, self._port, self._timeout = host or master_address.rpartition(":")[0], port, timeout

    def list_keys(self) -> list[str]:
        return self._get("get_all_keys").text.splitlines()

    def list_segments(self) -> list[LiveSegment]:
        try:
            return _Detail.model_validate_json(self._get("get_segments_detail").content).segments
        except ValueError:
            raise StoreError(f"{self._host}:{self._port} does not answer as a Mooncake master does") from None

    def _get(self, route: str) -> httpx.Response:
        try:
            url = httpx.URL(scheme="http", host=self._host, port=self._port, path=f"/{route}")
            return httpx.get(url, timeout=self._timeout, trust_env=False).raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            where = f"the master's HTTP port, {self._host}:{self._port}"
            raise StoreError(f"cannot ask {where} ({error}); run this on the master's host") from None
