"""The FastAPI app: the routes of OpenAI's API, with their guards and error handlers."""

import functools

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from gptcli.errors import RunError
from gptcli.serve import playground
from gptcli.serve.bodies import ChatBody, CompletionBody, read_body
from gptcli.serve.classifying import ClassifyBody, ClassifyRoute
from gptcli.serve.delivery import Delivery
from gptcli.serve.errors import ApiError, json_response
from gptcli.serve.guards import Guards
from gptcli.serve.models import Models
from gptcli.serve.replies import ChatReply, CompletionReply, Reply
from gptcli.serve.responses import ResponseReply
from gptcli.serve.responses_body import ResponsesBody


def create_app(models: Models, *, local_name: str | None, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # FastAPI's own pages would need the network
    public = {"/health", *playground.FILES}
    app.add_middleware(Guards, models.limits, local_name=local_name, api_key=api_key, public_paths=public)
    for kind in (ApiError, HTTPException, RunError, Exception):
        app.add_exception_handler(kind, _error_response)

    def add_api(
        path: str, schema: type[CompletionBody | ChatBody | ResponsesBody], reply: type[Reply]
    ) -> None:
        @app.post(path)
        async def generate(request: Request) -> Response:
            body = await read_body(request, schema)
            service = await models.service(body.model)
            service.check_generates()
            return Delivery(service.worker, await service.worker.in_thread(reply, service, body))

    add_api("/v1/completions", CompletionBody, CompletionReply)
    add_api("/v1/chat/completions", ChatBody, ChatReply)
    add_api("/v1/responses", ResponsesBody, ResponseReply)
    classify_route = functools.cache(ClassifyRoute)

    @app.post("/v1/classify")
    async def classify(request: Request) -> Response:
        body = await read_body(request, ClassifyBody)
        return await classify_route(await models.service(body.model)).answer(request, body)

    @app.get("/v1/models")
    async def cards() -> Response:
        return json_response({"object": "list", "data": [models.card(name) for name in models.names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(models.card(models.name_for(name)))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        state = models.health()
        return json_response(state, 200 if state["status"] == "ok" else 503)

    app.include_router(playground.routes(models))
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        return ApiError(error.status_code, message, headers=error.headers).response()
    message = str(error) if isinstance(error, RunError) else "The server failed. Its log says how."
    return ApiError(500, message).response()
