"""The HTTP routes: each API's, and the operator's."""

from fastapi import APIRouter, FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from kvrelay import __version__
from kvrelay.config.settings import RESPONSE_STORE_BYTES
from kvrelay.errors import RequestError
from kvrelay.frontend.frontend import Frontend
from kvrelay.pool.config import PoolConfig
from kvrelay.server.adapters import ADAPTER_BODIES, adapter_routes
from kvrelay.server.fields import ReleaseBody
from kvrelay.server.messages.body import CountBody, MessagesBody
from kvrelay.server.messages.routes import Messages
from kvrelay.server.metrics import ServerMetrics
from kvrelay.server.models import ServedModel
from kvrelay.server.openai.body import CompletionBody
from kvrelay.server.openai.chat_body import ChatBody
from kvrelay.server.openai.completions import Completions
from kvrelay.server.openai.tokenizing import DetokenizeBody, TokenizeBody, Tokenizing
from kvrelay.server.openapi import describe
from kvrelay.server.preparing import Preparer
from kvrelay.server.responses.body import ResponsesBody, StoredItemsBody
from kvrelay.server.responses.routes import Responses
from kvrelay.server.responses.store import ResponseStore
from kvrelay.server.responses.stored_routes import StoredRoutes
from kvrelay.server.steering import STEERING_BODIES, steering_routes
from kvrelay.web.drain import is_stopping
from kvrelay.web.guards import add_guards
from kvrelay.web.request import body_limit, read_body, read_field_names
from kvrelay.web.response_ids import STORED_ITEMS_ROUTE

_BODIES: dict[str, type[BaseModel]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/responses/input_tokens": ResponsesBody,
    STORED_ITEMS_ROUTE: StoredItemsBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/release_handoff": ReleaseBody,
    **STEERING_BODIES,
    **ADAPTER_BODIES,
}


def create_app(
    frontend: Frontend,
    model_name: str,
    api_key: str | None,
    store_bytes: int = RESPONSE_STORE_BYTES,
    pool: PoolConfig | None = None,
) -> FastAPI:
    """Whoever serves it reports each request to `app.state.count_http`."""
    app = FastAPI(title="kvrelay", version=__version__, openapi_url=None)
    model = ServedModel(model_name, frontend.info, frontend.adapters)
    preparer, metrics = Preparer(frontend, model), ServerMetrics(frontend, model, pool)
    app.state.count_http = metrics.count_http
    app.include_router(_completion_routes(preparer))
    app.include_router(_response_routes(preparer, ResponseStore(store_bytes)))
    app.include_router(_message_routes(preparer))
    app.include_router(steering_routes(preparer))
    app.include_router(_model_routes(model))
    app.include_router(adapter_routes(frontend.adapters, model_name))
    app.include_router(_operator_routes(frontend, metrics))

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return JSONResponse(describe(app, _BODIES, model.names))

    add_guards(app, api_key)
    return app


def _completion_routes(preparer: Preparer) -> APIRouter:
    routes = APIRouter()
    completions, tokenizing = Completions(preparer), Tokenizing(preparer.frontend, preparer.model)
    routes.post("/v1/completions")(completions.complete)
    routes.post("/v1/chat/completions")(completions.chat)
    routes.post("/tokenize")(tokenizing.tokenize)
    routes.post("/detokenize")(tokenizing.detokenize)
    return routes


def _response_routes(preparer: Preparer, store: ResponseStore) -> APIRouter:
    routes, responses = APIRouter(), Responses(preparer, store)
    stored = StoredRoutes(store, body_limit(preparer.frontend.prompts.reads_images))
    routes.post("/v1/responses")(responses.create)
    routes.post("/v1/responses/input_tokens")(responses.count)
    routes.get("/v1/responses/{response_id}")(stored.get)
    routes.delete("/v1/responses/{response_id}")(stored.delete)
    routes.get("/v1/responses/{response_id}/input_items")(stored.input_items)
    routes.post(STORED_ITEMS_ROUTE)(stored.items)
    return routes


def _message_routes(preparer: Preparer) -> APIRouter:
    routes, messages = APIRouter(), Messages(preparer)
    routes.post("/v1/messages")(messages.create)
    routes.post("/v1/messages/count_tokens")(messages.count)
    return routes


def _model_routes(model: ServedModel) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/models")
    async def list_models() -> Response:
        """The model, and then its adapters."""
        return JSONResponse({"object": "list", "data": list(map(model.card, model.names))})

    @routes.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(model.card(model.require(name)))

    @routes.get("/server_info", include_in_schema=False)
    @routes.get("/model_info", include_in_schema=False)
    async def sglang_info() -> Response:
        """sglang-router learns the model's name only from these."""
        return JSONResponse({"served_model_name": model.name, "model_path": model.name, "is_generation": True})

    return routes


def _operator_routes(frontend: Frontend, metrics: ServerMetrics) -> APIRouter:
    routes, engine = APIRouter(), frontend.engine

    @routes.get("/health")
    @routes.head("/health", include_in_schema=False)
    async def health(request: Request) -> Response:
        """200 while the server takes requests, else 503."""
        status = "stopping" if is_stopping(request) else "unavailable" if engine.stop_reason else "ok"
        return JSONResponse({"status": status, "pool": engine.stats.pool}, 200 if status == "ok" else 503)

    @routes.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def scrape() -> Response:
        """For Prometheus."""
        return Response(await metrics.scrape(), media_type=CONTENT_TYPE_LATEST)

    @routes.post("/release_handoff")
    async def release_handoff(request: Request) -> Response:
        """Lets go of a `context_only` request's pages, which no generation server will take."""
        body = await read_body(request, ReleaseBody)
        engine.release_handoff(body.disaggregated_params.ticket())
        return JSONResponse({"status": "ok"})

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        """Empties this server's cache for every tenant, but not the pool."""
        await _refuse_arguments(request)
        engine.reset_prefix_cache()
        return JSONResponse({"status": "ok"})

    return routes


async def _refuse_arguments(request: Request) -> None:
    """Whoever sends one means to empty less than everything."""
    names = [*await read_field_names(request), *request.query_params]
    if "x-cache-salt" in request.headers:
        names.append("x-cache-salt")
    if names:
        name = names[0][:100]
        message = f"/reset_prefix_cache empties the cache of every tenant, and takes no {name!r}; nothing was emptied"
        raise RequestError(name, message)
