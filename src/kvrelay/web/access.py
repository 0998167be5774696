"""Gives each HTTP request an id, and reports it when it ends."""

from collections.abc import Sequence
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.system.series import drop_other_models
from kvrelay.web.exchange import Exchange, Report, exchanging
from kvrelay.web.guards import OPEN_ROUTES

CLIENT_LEFT = 499
"""As in nginx, the status of a request whose client left before it had one."""
_GENERATING_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")


class Access:
    """Leaves out the routes that are polled."""

    def __init__(self, app: ASGIApp, reports: Sequence[Report]) -> None:
        self._app, self._reports = app, reports

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_ROUTES:
            await self._app(scope, receive, send)
            return
        headers, (client, _) = Headers(scope=scope), scope.get("client") or ("", 0)
        with exchanging(headers.get("x-request-id", ""), client, headers, self._reports) as exchange:
            exchange.method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
            exchange.status = CLIENT_LEFT
            # So that the router passes on an id that it has made.
            others = (header for header in scope["headers"] if header[0] != b"x-request-id")
            scope["headers"] = [*others, (b"x-request-id", exchange.id.encode())]
            try:
                await self._app(scope, receive, lambda message: send(_with_id(message, exchange)))
            finally:
                exchange.route = _route(scope)


class RequestCounter:
    """A `Report`."""

    def __init__(self, name: str, registry: CollectorRegistry, models: Sequence[str] = ("",)) -> None:
        labels = ("route", "status", "model")
        self._counter = Counter(name, "HTTP requests that have ended", labels, registry=registry)
        self.name_models(models)

    def name_models(self, models: Sequence[str]) -> None:
        drop_other_models(self._counter, ("", *models))
        for route in _GENERATING_ROUTES:  # Prometheus sees no rise in a series that is new
            for model in models:
                for status in (200, 400, 500, 503):
                    self._counter.labels(route, status, model)

    def __call__(self, exchange: Exchange) -> None:
        self._counter.labels(exchange.route, exchange.status, exchange.model).inc()


def _with_id(message: Message, exchange: Exchange) -> Message:
    """Notes the status too. OpenAI's SDK reads the first header, and Anthropic's the second."""
    if message["type"] != "http.response.start":
        return message
    exchange.status = message["status"]
    ids = [(name, exchange.id.encode()) for name in (b"x-request-id", b"request-id")]
    return {**message, "headers": [*message["headers"], *ids]}


def _route(scope: Scope) -> str:
    """Its pattern, since the path is the client's text, and may hold a stored response's secret id."""
    if route := scope.get("route"):
        return str(route.path)
    return scope["path"] if scope["path"] in _GENERATING_ROUTES else "other"  # it was refused before it was routed
