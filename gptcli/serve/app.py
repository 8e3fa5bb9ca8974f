"""The FastAPI app: the routes of OpenAI's API, with their guards and error handlers."""

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from gptcli.errors import RunError
from gptcli.serve import playground
from gptcli.serve.bodies import ChatBody, CompletionBody, read_body
from gptcli.serve.delivery import Delivery
from gptcli.serve.errors import ApiError, json_response
from gptcli.serve.guards import Guards
from gptcli.serve.replies import ChatReply, CompletionReply
from gptcli.serve.responses import ResponseReply
from gptcli.serve.responses_body import ResponsesBody, stateless
from gptcli.serve.service import Service


def create_app(service: Service, *, local_name: str | None, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # FastAPI's own pages would need the network
    app.add_middleware(
        Guards,
        local_name=local_name,
        api_key=api_key,
        public_paths={"/health", *playground.FILES},
        limits=service.limits,
    )
    for kind in (ApiError, HTTPException, RunError, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        return Delivery(service.worker, await service.worker.in_thread(CompletionReply, service, body))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        return Delivery(service.worker, await service.worker.in_thread(ChatReply, service, body))

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        body = await read_body(request, ResponsesBody)
        return Delivery(service.worker, await service.worker.in_thread(ResponseReply, service, body))

    @app.api_route("/v1/responses/resp_{rest:path}", methods=["GET", "POST", "DELETE"])
    @app.api_route("/v1/conversations{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored(rest: str) -> Response:
        raise stateless(None, 404)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [_model_card(service)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return json_response(_model_card(service))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        state = service.worker.health()
        return json_response(state, 200 if state["status"] == "ok" else 503)

    app.include_router(playground.routes(service))
    return app


def _model_card(service: Service) -> dict[str, Any]:
    return {"id": service.name, "object": "model", "created": service.created, "owned_by": "gptcli"}


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        return ApiError(error.status_code, message, headers=error.headers).response()
    message = str(error) if isinstance(error, RunError) else "The server failed. Its log says how."
    return ApiError(500, message).response()
