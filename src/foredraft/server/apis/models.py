"""The list of models, which has one entry, in a shape that OpenAI's and Anthropic's clients both read."""

from datetime import UTC, datetime

from fastapi import FastAPI

from foredraft.server.models.server import Server
from foredraft.server.replies.query import Json


def add_routes(app: FastAPI, server: Server) -> None:
    engine, name = server.model.engine, server.model.name
    since = datetime.fromtimestamp(server.created, UTC).isoformat()
    card = {
        "id": name,
        "object": "model",
        "created": server.created,
        "owned_by": "foredraft",
        "type": "model",
        "display_name": name,
        "created_at": since,
        "lifecycle": "active",
        "max_model_len": engine.target.context_length,
        "draft": engine.setup.draft,
        "images": engine.takes_images,
    }

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card], "has_more": False, "first_id": name, "last_id": name}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        server.check_model(name)
        return card
