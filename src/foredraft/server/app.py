"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from foredraft import __version__
from foredraft.engine import Engine
from foredraft.server.apis import BODIES, error_response, models, ollama, responses, tokens
from foredraft.server.apis.fields import Body, ignored_fields
from foredraft.server.apis.writer import Writer
from foredraft.server.http.body import parse_body, receive_body
from foredraft.server.http.encoding import JsonResponse
from foredraft.server.http.failures import ApiError
from foredraft.server.http.guard import IGNORED_HEADER, Guard
from foredraft.server.http.request_log import RequestLog
from foredraft.server.models.server import Server
from foredraft.server.replies.query import Json
from foredraft.server.replies.response_store import Client
from foredraft.server.replies.response_stream import ResponseStream
from foredraft.server.settings import ServerSettings

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/markdown.js": ("markdown.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_SCHEMAS = "#/components/schemas/"


def create_app(engine: Engine, settings: ServerSettings) -> FastAPI:
    server = Server(engine, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(server.driver.stop)

    # FastAPI's own documentation pages would load scripts from elsewhere.
    app = FastAPI(docs_url=None, redoc_url=None, lifespan=lifespan, default_response_class=JsonResponse)
    app.add_middleware(Guard, settings, {*_PAGE, "/health", "/openapi.json"})
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[IGNORED_HEADER, "retry-after"],
        )

    for path, (name, media_type) in _PAGE.items():
        app.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)(_asset(name, media_type))
    for path, body in BODIES.items():
        content = {"application/json": {"schema": {"$ref": _SCHEMAS + body.__name__}}}
        described = {"requestBody": {"required": True, "content": content}}
        app.post(path, name=body.__name__, openapi_extra=described)(_endpoint(server, body))
    for api in (models, responses, ollama, tokens):
        api.add_routes(app, server)

    @app.get("/health")
    async def health() -> Json:
        server.check_engine()
        return {"status": "ok"}

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(server.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code == 404:
            routes = ", ".join(f"{min(r.methods)} {r.path}" for r in app.routes if hasattr(r, "methods"))  # type: ignore[attr-defined]
            error = ApiError(404, f"there is no such route; this server has {routes}", code="unknown_route")
        return error_response(request.scope["path"], ApiError.of(error))

    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, refuse)
    app.openapi = cache(lambda: _openapi(app))  # type: ignore[method-assign]
    return app


def _endpoint(server: Server, model: type[Body]) -> Callable[[Request], Awaitable[Response]]:
    """FastAPI would parse the body on the event loop."""

    async def endpoint(request: Request) -> Response:
        request_log, data = RequestLog.of(request.scope), await receive_body(request.headers, request.receive)

        def read() -> Response:
            body = parse_body(data, model)
            server.check_model(body.model)
            request_log.ignored = ignored_fields(body, server.settings.strict)
            answer = body.answer(server.model, Client(request_log.client, server.store))
            return (
                ResponseStream(server, answer, request_log, len(data))
                if isinstance(answer, Writer)
                else JsonResponse(answer)
            )

        try:
            return await server.off_the_loop(read, len(data))
        except Exception as error:
            raise server.failure(error) from None

    return endpoint


def _openapi(app: FastAPI) -> Json:
    document = get_openapi(title="foredraft", version=__version__, routes=app.routes)
    bodies = [(body, "validation") for body in BODIES.values()]
    schemas = models_json_schema(bodies, ref_template=_SCHEMAS + "{model}")[1]["$defs"]  # type: ignore[arg-type]
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
    return document


def _asset(name: str, media_type: str) -> Callable[[], Response]:
    content = (files("foredraft.server") / "page" / name).read_bytes()
    return lambda: Response(content, media_type=media_type, headers=_PAGE_HEADERS)
