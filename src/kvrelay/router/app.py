"""The router's routes."""

from functools import partial

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvrelay.router.call import Call
from kvrelay.router.metrics import RouterCollector
from kvrelay.router.router import Router
from kvrelay.web.admission import is_stopping
from kvrelay.web.guards import add_guards
from kvrelay.web.responder import Responder


def create_app(router: Router, api_key: str | None) -> FastAPI:
    app = FastAPI(title="kvrelay router", openapi_url=None)
    _add_relayed_routes(app, router)
    _add_operator_routes(app, router)
    add_guards(app, api_key)
    return app


def _add_relayed_routes(app: FastAPI, router: Router) -> None:
    @app.post("/v1/completions")
    @app.post("/v1/chat/completions")
    async def generate(request: Request) -> Response:
        return Responder(partial(router.generate, await Call.read(request)))

    @app.get("/v1/models")
    @app.get("/v1/models/{name:path}")
    @app.get("/version")
    @app.post("/tokenize")
    @app.post("/detokenize")
    async def look_up(request: Request) -> Response:
        return Responder(partial(router.look_up, await Call.read(request)))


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
