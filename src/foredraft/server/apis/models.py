"""The list of models, which has one entry, in a shape that OpenAI's and Anthropic's clients both read."""

from datetime import UTC, datetime

from fastapi import FastAPI

from foredraft.server.models.service import Service
from foredraft.server.replies.query import Json


def add_routes(app: FastAPI, service: Service) -> None:
    engine, name = service.engine, service.name
    since = datetime.fromtimestamp(service.created, UTC).isoformat()
    card = {
        "id": name,
        "object": "model",
        "created": service.created,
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
        service.check_model(name)
        return card
