"""The thread that steps the engine, so that the event loop never waits for a pass."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable

from foredraft.decoding.reply import Chunk
from foredraft.decoding.request import Request
from foredraft.decoding.shared_core import SharedCore
from foredraft.errors import EngineError

Deliver = Callable[[Chunk | BaseException], object]


class Driver:
    """Requests join and leave between steps. It takes every chunk at once, so a slow client holds no KV."""

    def __init__(self, shared: SharedCore) -> None:
        self._shared = shared
        self.failure: EngineError | None = None  # after which no request can succeed
        self._changes: queue.SimpleQueue[tuple[Request, Deliver | None] | None] = queue.SimpleQueue()
        self._unfinished: list[Request] = []
        self._readers: dict[Request, Deliver] = {}
        self._thread = threading.Thread(target=self._run, name="foredraft", daemon=True)
        self._thread.start()

    def add(self, request: Request, deliver: Deliver) -> None:
        self._changes.put((request, deliver))

    def drop(self, request: Request) -> None:
        self._changes.put((request, None))

    def stop(self) -> None:
        self._changes.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._apply_changes():
            try:
                for request, outcome in self._shared.advance(self._unfinished):
                    self._deliver(request, outcome)
            except BaseException as error:  # the engine's own fault; its clients must not wait for ever
                for request in self._unfinished:
                    request.cancelled = True
                    self._deliver(request, error)
                self._unfinished.clear()

    def _deliver(self, request: Request, outcome: Chunk | BaseException) -> None:
        if isinstance(outcome, EngineError) and not self.failure:
            logging.getLogger("foredraft").error("the engine has failed: %s", outcome)
            self.failure = outcome
        self._readers[request](outcome)

    def _apply_changes(self) -> bool:
        """Waits while there is nothing to do. False means stop."""
        with contextlib.suppress(queue.Empty):
            while change := self._changes.get(block=not self._unfinished):
                request, deliver = change
                if deliver:
                    self._readers[request] = deliver
                    self._shared.start(request, self._unfinished)
                elif self._readers.pop(request, None) and request in self._unfinished:
                    self._unfinished.remove(request)
                    self._shared.cancel([request])
            return False
        return True
