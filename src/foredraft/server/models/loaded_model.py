"""A model in memory, and what its requests need of it."""

from contextlib import suppress
from functools import lru_cache

from foredraft.engine import Engine
from foredraft.errors import InputError
from foredraft.server.replies.request_builder import RequestBuilder
from foredraft.server.settings import MAX_PAUSE_SECONDS, ServerSettings


class LoadedModel:
    def __init__(self, name: str, engine: Engine, settings: ServerSettings) -> None:
        self.name, self.engine = name, engine
        with suppress(InputError):  # only the requests that need it will fail
            _ = engine.vocabulary  # takes a second, which the first of them should not wait for
        engine.core.scheduler.max_pause = MAX_PAUSE_SECONDS
        self.request_builder = RequestBuilder(engine, settings)
        self.token_bytes = lru_cache(maxsize=1 << 16)(lambda token: engine.vocabulary.bytes_of(token))
