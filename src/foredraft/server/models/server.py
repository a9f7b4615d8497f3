"""What all of a server's requests share: the engine, its thread, the queue's length and the metrics."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import TypeVar

import anyio
from huggingface_hub.constants import HF_HUB_CACHE

from foredraft.engine import Engine
from foredraft.errors import InputError
from foredraft.server.http.failures import ApiError
from foredraft.server.models.driver import Driver
from foredraft.server.models.loaded_model import LoadedModel
from foredraft.server.models.metrics import Metrics
from foredraft.server.replies.response_store import ResponseStore
from foredraft.server.settings import ServerSettings

Result = TypeVar("Result")

_SMALL_BODY_BYTES = 16 << 10


class Server:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self.settings, self.created = settings, int(time.time())
        self.model = LoadedModel(settings.name or engine.setup.model, engine, settings)
        self.metrics, self.driver = Metrics(engine), Driver(engine.shared)
        self.store = None if settings.replicated else ResponseStore()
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
        short = PurePath(self.model.name).name
        if not {name, name.removesuffix(":latest")} & {"", self.model.name, short}:
            shown = short if os.path.exists(self.model.name) else self.model.name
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
