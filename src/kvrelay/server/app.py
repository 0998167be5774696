"""The routes."""

from fastapi import APIRouter, FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvrelay.errors import KvRelayError
from kvrelay.llm.client import EngineClient
from kvrelay.llm.frontend import Frontend
from kvrelay.server.auth import RequireApiKey
from kvrelay.server.body import read_body
from kvrelay.server.completions import Completions
from kvrelay.server.errors import error_response
from kvrelay.server.metrics import EngineCollector
from kvrelay.server.models import ServedModel
from kvrelay.server.schemas import ReleaseBody


def create_app(frontend: Frontend, model_name: str, api_key: str | None) -> FastAPI:
    app = FastAPI(title="kvrelay", openapi_url=None)
    app.include_router(_openai_routes(frontend, ServedModel(model_name, frontend.info)))
    app.include_router(_operator_routes(frontend.engine))
    for kind in (KvRelayError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)
    if api_key:
        app.add_middleware(RequireApiKey, api_key=api_key)
    return app


def _openai_routes(frontend: Frontend, model: ServedModel) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    completions = Completions(frontend, model)
    routes.post("/completions")(completions.complete)
    routes.post("/chat/completions")(completions.chat)

    @routes.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(model.cards.values())})

    @routes.get("/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(model.cards[model.require(name)])

    return routes


def _operator_routes(engine: EngineClient) -> APIRouter:
    routes = APIRouter()
    registry = CollectorRegistry()
    registry.register(EngineCollector(engine))

    @routes.get("/health")
    async def health() -> Response:
        status, code = ("unavailable", 503) if engine.stop_reason else ("ok", 200)
        return JSONResponse({"status": status, "pool": engine.stats.pool}, code)

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @routes.post("/release_handoff")
    async def release_handoff(request: Request) -> Response:
        body = await read_body(request, ReleaseBody)
        engine.release_handoff(body.disaggregated_params.ticket())
        return JSONResponse({"status": "ok"})

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        engine.reset_prefix_cache()
        return JSONResponse({"status": "ok"})

    return routes


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error)
