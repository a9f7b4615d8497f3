"""Lets threads share the decode loop: whichever one lacks a chunk takes the next step, for all of them."""

import os
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from foredraft.decoding.core import Core
from foredraft.decoding.reply import Chunk
from foredraft.decoding.request import Request
from foredraft.errors import EngineError, InputError

_CLOSED = "this engine has been closed; load another"


class SharedCore:
    def __init__(self, core: Core, survives_fork: bool) -> None:
        self._open_core: Core | None = core
        self._max_batch, self._survives_fork = core.scheduler.max_batch, survives_fork
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._stepping_thread: int | None = None
        self._process = os.getpid()

    def run(self, requests: Sequence[Request]) -> Generator[tuple[Request, Chunk], None, None]:
        """The chunks of these requests. The first error, or closing the generator, cancels the rest."""
        unfinished: list[Request] = []
        waiting, started, group = iter(requests), time.perf_counter(), object()
        try:
            while True:
                # Every step scans the started requests, so only two batches of them start at a time.
                for request in islice(waiting, 2 * self._max_batch - len(unfinished)):
                    request.group = group
                    self.start(request, unfinished)
                    request.started = started
                if not unfinished:
                    return
                for request, outcome in self.advance(unfinished):
                    if isinstance(outcome, BaseException):
                        raise outcome
                    yield request, outcome
        finally:
            self.cancel(unfinished)

    def start(self, request: Request, unfinished: list[Request]) -> None:
        unfinished.append(request)
        self.require_open().add(request)

    def advance(self, unfinished: list[Request]) -> Iterator[tuple[Request, Chunk | BaseException]]:
        """Yields their chunks and errors, after one step if there are none. Ended requests are removed."""
        self._wait_for_turn()
        with self._lock:
            if not any(request.outbox or request.error for request in unfinished):
                try:
                    self._stepping_thread = threading.get_ident()
                    self.require_open().step()
                finally:
                    self._stepping_thread = None
        for request in [request for request in unfinished if request.outbox or request.error]:
            error = request.error  # read first: nothing is published after it
            while request.outbox:
                chunk = request.outbox.popleft()
                if chunk.reply:
                    unfinished.remove(request)
                yield request, chunk
            if error and request in unfinished:
                unfinished.remove(request)
                yield request, error

    def cancel(self, requests: Sequence[Request]) -> None:
        if not (core := self._open_core):
            return
        for request in requests:
            core.cancel(request)
        # Never wait here: the garbage collector may close a stream in the middle of a step.
        if requests and self._lock.acquire(blocking=False):
            try:
                core.scheduler.sweep()
            finally:
                self._lock.release()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        self._wait_for_turn()
        with self._lock:
            self.require_open().scheduler.sweep()
            yield

    def close(self) -> None:
        """Waits for the current step, fails the unfinished requests, and lets go of the loop."""
        self._wait_for_turn()
        with self._lock:
            core, self._open_core = self._open_core, None
            if core:
                for request in (*core.scheduler.running, *tuple(core.scheduler.waiting)):
                    if not request.over:
                        request.error = EngineError(_CLOSED)
                core.scheduler.sweep()

    def require_open(self) -> Core:
        if not (core := self._open_core):
            raise EngineError(_CLOSED)
        return core

    def _wait_for_turn(self) -> None:
        if self._process != os.getpid():
            if self._lock.locked() or not self._survives_fork:
                why = "was running" if self._survives_fork else "was loaded on PyTorch"
                raise InputError(
                    f'this engine {why} when the process forked; start processes with "spawn", '
                    "and load an engine in each"
                )
            self._turnstile, self._process = threading.Lock(), os.getpid()
        if self._lock.locked() and self._stepping_thread == threading.get_ident():
            raise InputError("a stop_check or a drafter may not call the engine that is running it")
        with self._turnstile, self._lock:  # a thread that is already waiting goes first
            pass
