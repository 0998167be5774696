"""How the HTTP APIs differ on the wire, as far as both the servers and the router must know."""

from typing import Any

from starlette.responses import JSONResponse

from kvrelay.web.errors import as_http_error

Json = dict[str, Any]

ANTHROPIC_OVERLOADED = 529
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    ANTHROPIC_OVERLOADED: "overloaded_error",
}


class Api:
    """OpenAI's completions and chat, and every route that belongs to no other API."""

    last_events: frozenset[str] = frozenset()
    """The names of the events that end a stream. Without any, events have no names, and `[DONE]` ends it."""
    prompt_count = "prompt_tokens"
    cache_counts: tuple[str, ...] = ("prompt_tokens_details",)
    """The fields of the usage that depend on what was cached."""

    def error_response(self, error: Exception) -> JSONResponse:
        return JSONResponse(self.error_body(error), self._status(error), getattr(error, "headers", None))

    def error_body(self, error: Exception) -> Json:
        http = as_http_error(error)
        kind = "invalid_request_error" if http.status < 500 else "server_error"
        return {"error": {"message": str(http), "type": kind, "param": http.param, "code": http.code}}

    def failure_events(self, error: Exception, first: Json, count: int) -> list[Json]:
        """What ends a stream that began with the event `first`, and has had `count` events."""
        return [self.error_body(error)]

    def _status(self, error: Exception) -> int:
        return as_http_error(error).status


class ResponsesApi(Api):
    last_events = frozenset({"response.completed", "response.incomplete", "response.failed"})
    prompt_count = "input_tokens"
    cache_counts = ("input_tokens_details",)

    def failure_events(self, error: Exception, first: Json, count: int) -> list[Json]:
        """The SDK raises at an event that holds an `error`, and Codex reads only `response.failed`."""
        fault = self.error_body(error)["error"]
        begun = first["response"] if isinstance(first.get("response"), dict) else {}
        failed = {**begun, "status": "failed", "error": {"code": "server_error", "message": fault["message"]}}
        return [
            {**fault, "type": "error", "error": fault, "sequence_number": count},
            {"type": "response.failed", "response": failed, "sequence_number": count + 1},
        ]


class MessagesApi(Api):
    last_events = frozenset({"message_stop", "error"})
    prompt_count = "input_tokens"
    cache_counts = (
        "input_tokens",
        "input_tokens_details",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
        "cache_creation",
    )

    def error_body(self, error: Exception) -> Json:
        """It keeps OpenAI's `param` and `code` beside its own fields, since the router acts on them."""
        status, fault = self._status(error), super().error_body(error)["error"]
        kind = _ANTHROPIC_KINDS.get(status, "invalid_request_error" if status < 500 else "api_error")
        details = {"details": {"error_code": fault["code"]}} if fault["code"] else {}
        return {"type": "error", "error": {**fault, "type": kind, **details}}

    def _status(self, error: Exception) -> int:
        http = as_http_error(error)
        return ANTHROPIC_OVERLOADED if http.code == "overloaded" else http.status


COMPLETIONS, RESPONSES, MESSAGES = Api(), ResponsesApi(), MessagesApi()


def api_of(path: str) -> Api:
    if path.startswith("/v1/messages"):
        return MESSAGES
    return RESPONSES if path.startswith("/v1/responses") else COMPLETIONS
