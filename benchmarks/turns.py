"""Several ways of answering that share one loaded model, and take turns a pass at a time."""

import time
from collections.abc import Sequence

from benchmarks.common import timed
from foredraft import Engine, Sampling, Speculation
from foredraft.decoding.core import Core
from foredraft.decoding.request import Request


class Way:
    """One way of answering, in a decode loop of its own, and the seconds that it has taken."""

    def __init__(self, core: Core, speculation: Speculation, cache_salt: int) -> None:
        self._core, self._speculation, self._cache_salt = core, speculation, cache_salt
        self.requests: list[Request] = []
        self.seconds = 0.0

    def start(self, engine: Engine, batch: list[list[int]], sampling: Sampling) -> None:
        start = time.perf_counter()
        self.requests = [engine.request(prompt, sampling, self._speculation) for prompt in batch]
        for request in self.requests:
            request.cache_salt = self._cache_salt
            self._core.add(request)
        self.seconds += time.perf_counter() - start

    def progress(self) -> tuple[int, int]:
        """The tokens that it has written, and then those that it has read."""
        read = sum(request.sequence.length for request in self.requests if request.sequence)
        return sum(request.stats.output_tokens for request in self.requests), read

    def step(self) -> None:
        self.seconds += timed(self._core.step)
        for request in self.requests:
            request.outbox.clear()


def take_turns(ways: Sequence[Way], engine: Engine, batch: list[list[int]], sampling: Sampling) -> None:
    """Answers a batch in each way. Whichever is behind takes the next pass, so all meet the same machine."""
    for way in ways:
        way.start(engine, batch, sampling)
    while busy := [way for way in ways if not all(request.over for request in way.requests)]:
        min(busy, key=Way.progress).step()
    outputs = [[request.output for request in way.requests] for way in ways]
    assert outputs == outputs[:1] * len(ways)
