"""A model in memory, and what its requests need of it."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from foredraft.engine import Engine
from foredraft.errors import EngineError, InputError
from foredraft.server.models.listing import Listing
from foredraft.server.replies.request_builder import RequestBuilder
from foredraft.server.settings import MAX_PAUSE_SECONDS, ServerSettings


class Reservation(NamedTuple):
    """A model's part of the memory budget."""

    size: int  # in bytes, with its KV cache full
    device: str
    budget: int  # for all the models on that device


class LoadedModel:
    def __init__(
        self, listing: Listing, engine: Engine, memory: Reservation, settings: ServerSettings
    ) -> None:
        self.listing, self.name, self.engine, self.memory = listing, listing.name, engine, memory
        with suppress(InputError):  # only the requests that need it will fail
            _ = engine.vocabulary  # takes a second, which the first of them should not wait for
        engine.core.scheduler.max_pause = MAX_PAUSE_SECONDS
        self.request_builder = RequestBuilder(engine, settings)
        self.token_bytes = lru_cache(maxsize=1 << 16)(lambda token: engine.vocabulary.bytes_of(token))
        self.failure: EngineError | None = None  # after which no request can succeed

        # The pool keeps these.
        self.holders = 0  # the requests that are using it
        self.last_used = 0.0  # by `time.monotonic`
        self.keep_alive = float("inf") if listing.named else settings.keep_alive
