"""The page's files, and the route that parses its replies' Markdown."""

import asyncio
from collections.abc import Callable
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from foredraft.server.http.body import parse_object, receive_body, validated
from foredraft.server.http.encoding import JsonResponse
from foredraft.server.http.request_log import RequestLog
from foredraft.server.page.markdown import render_blocks

_SCRIPTS = ("page.js", "elements.js", "markdown.js", "storage.js")
FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}": (name, "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class _MarkdownBody(BaseModel):
    text: str


def add_routes(app: FastAPI) -> None:
    for path, (name, media_type) in FILES.items():
        app.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)(_file(name, media_type))
    one_at_a_time = asyncio.Lock()  # parsing shares the GIL with decoding

    @app.post("/page/markdown", include_in_schema=False)
    async def markdown(request: Request) -> Response:
        data = await receive_body(request)
        async with one_at_a_time:
            blocks = await asyncio.to_thread(
                lambda: render_blocks(validated(parse_object(data), _MarkdownBody).text)
            )
        RequestLog.of(request.scope).routine = True
        return JsonResponse({"blocks": blocks})


def _file(name: str, media_type: str) -> Callable[[], Response]:
    content = (files("foredraft.server.page") / name).read_bytes()
    return lambda: Response(content, media_type=media_type, headers=_HEADERS)
