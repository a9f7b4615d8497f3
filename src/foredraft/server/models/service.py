"""What all of a server's requests share: the engine, its thread, the queue's length and the metrics."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import PurePath
from typing import TypeVar

import anyio
from huggingface_hub.constants import HF_HUB_CACHE

from foredraft.engine import Engine
from foredraft.errors import InputError
from foredraft.server.http.failures import ApiError
from foredraft.server.models.driver import Driver
from foredraft.server.models.metrics import Metrics
from foredraft.server.replies.request_builder import RequestBuilder
from foredraft.server.replies.response_store import ResponseStore
from foredraft.server.settings import MAX_PAUSE_SECONDS, ServerSettings

Result = TypeVar("Result")

_SMALL_BODY_BYTES = 16 << 10


class Service:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self.engine, self.settings = engine, settings
        self.name, self.created = settings.name or engine.setup.model, int(time.time())
        with suppress(InputError):  # only the requests that need it will fail
            _ = engine.vocabulary  # takes a second, which the first of them should not wait for
        self.request_builder, self.metrics, self.store = (
            RequestBuilder(engine, settings),
            Metrics(engine),
            ResponseStore(),
        )
        engine.core.scheduler.max_pause = MAX_PAUSE_SECONDS
        self.driver = Driver(engine.shared)
        self.token_bytes = lru_cache(maxsize=1 << 16)(lambda token: engine.vocabulary.bytes_of(token))
        # Busy threads take turns with the decode thread and the event loop, so few may work on large bodies.
        self._large_lane = anyio.CapacityLimiter(2)
        self._room = settings.max_queue
        names = filter(None, (engine.setup.model, engine.setup.draft))
        self._folders = [
            HF_HUB_CACHE,
            *(os.path.dirname(os.path.abspath(n)) for n in names if os.path.exists(n)),
        ]

    def check_model(self, name: str) -> None:
        """Ollama's clients add a tag to a name that has none."""
        short = PurePath(self.name).name
        if not {name, name.removesuffix(":latest")} & {"", self.name, short}:
            shown = short if os.path.exists(self.name) else self.name
            raise ApiError(404, f"this server runs {shown}, not {name}", "model", "model_not_found")

    def check_engine(self) -> None:
        if self.driver.failure:
            raise ApiError.of(self.driver.failure)

    def failure(self, error: BaseException) -> ApiError:
        """What a client is told of an error. It names none of this machine's folders."""
        if isinstance(error, InputError):
            message = str(error)
            for folder in self._folders:
                message = message.replace(folder + os.sep, "")
            return ApiError(400, message)
        return ApiError.of(error)

    async def off_the_loop(self, work: Callable[[], Result], body_bytes: int) -> Result:
        lane = self._large_lane if body_bytes > _SMALL_BODY_BYTES else None
        return await anyio.to_thread.run_sync(work, limiter=lane)

    @contextmanager
    def room_for(self, choices: int) -> Iterator[None]:
        """On the event loop only."""
        most = self.settings.max_queue
        if choices > most:
            raise ApiError(400, f"this server's queue holds {most} choices; ask for fewer", "n")
        if choices > self._room:
            raise ApiError(429, f"the queue of {most} is full; try again", code="queue_full")
        self._room -= choices
        try:
            yield
        finally:
            self._room += choices
