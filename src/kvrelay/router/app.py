"""The router's routes, and its own figures for Prometheus."""

from collections.abc import Iterator
from functools import partial

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from kvrelay.router.call import Call
from kvrelay.router.router import Router
from kvrelay.web.adapters import LOAD_ROUTE, UNLOAD_ROUTE
from kvrelay.web.drain import is_stopping
from kvrelay.web.guards import add_guards
from kvrelay.web.responder import Responder


def create_app(router: Router, api_key: str | None) -> FastAPI:
    app = FastAPI(title="kvrelay router", openapi_url=None)
    _add_relayed_routes(app, router)
    _add_operator_routes(app, router)
    add_guards(app, api_key)
    return app


def _add_relayed_routes(app: FastAPI, router: Router) -> None:
    async def generate(request: Request) -> Response:
        return Responder(partial(router.generate, await Call.read(request)))

    for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"):
        app.add_route(path, generate, ["POST"])  # a plain route, since FastAPI's own take time to find their arguments

    @app.get("/v1/models")
    @app.get("/v1/models/{name:path}")
    @app.get("/version")
    @app.post("/tokenize")
    @app.post("/detokenize")
    @app.post("/v1/responses/input_tokens")
    @app.post("/v1/messages/count_tokens")
    async def look_up(request: Request) -> Response:
        return Responder(partial(router.look_up, await Call.read(request)))

    @app.post("/cache/lookup")
    @app.post("/cache/prefetch")
    @app.post("/cache/pin")
    @app.post("/cache/release")
    @app.post("/cache/delete")
    async def steer(request: Request) -> Response:
        return Responder(partial(router.steer, await Call.read(request)))

    @app.post(LOAD_ROUTE)
    @app.post(UNLOAD_ROUTE)
    async def change_adapter(request: Request) -> Response:
        """It goes on if the client leaves, or only some servers might get it."""
        return PlainTextResponse(await router.change_adapter(await Call.read(request)))

    @app.get("/v1/responses/{response_id}")
    @app.delete("/v1/responses/{response_id}")
    @app.get("/v1/responses/{response_id}/input_items")
    async def stored_response(request: Request, response_id: str) -> Response:
        return Responder(partial(router.stored.relay, await Call.read(request), response_id))


def _add_operator_routes(app: FastAPI, router: Router) -> None:
    registry = CollectorRegistry()
    registry.register(RouterCollector(router))

    @app.get("/health")
    @app.head("/health")
    async def health(request: Request) -> Response:
        status = "stopping" if is_stopping(request) else "ok" if router.can_serve else "unavailable"
        code = 200 if status == "ok" else 503
        up = sum(bool(backend.is_up) for backend in router.backends)
        return JSONResponse({"status": status, "servers": {"up": up, "down": len(router.backends) - up}}, code)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class RouterCollector(Collector):
    """Has none of the servers' figures: each is scraped at its own address."""

    def __init__(self, router: Router) -> None:
        self._router = router

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("kvrelay_router_server_up", "1 if the server is healthy", labels=["server"])
        load = GaugeMetricFamily("kvrelay_router_open_requests", "Requests open on the server", labels=["server"])
        ended = CounterMetricFamily("kvrelay_router_requests", "Attempts that have ended", labels=["server", "outcome"])
        for backend in self._router.backends:
            up.add_metric([backend.url], bool(backend.is_up))
            load.add_metric([backend.url], backend.load)
            for outcome in ("answered", "refused", "failed", "cancelled"):
                ended.add_metric([backend.url, outcome], backend.outcomes[outcome])
        yield from (up, load, ended)
        if disaggregation := self._router.disaggregation:
            handoffs = CounterMetricFamily("kvrelay_router_handoffs", "Hand-offs, by their end", labels=["outcome"])
            for outcome in ("completed", "released", "skipped"):
                handoffs.add_metric([outcome], disaggregation.outcomes[outcome])
            yield handoffs
