"""Runs a peer in a process of its own, so that its threads, memory and faults stay there."""

import importlib
import multiprocessing
from collections.abc import Callable
from typing import Any

from benchmarks.common import Run

_TIMEOUT_SECONDS = 300
_loaded: list[Any] = []  # in the peer's process, its Runner


class Peer:
    """`module` has SETTINGS, and a Runner whose `answer` takes a setting, a prompt, a length and `cold`."""

    def __init__(self, module: str, *arguments: object) -> None:
        self._pool = multiprocessing.get_context("spawn").Pool(1)
        self.settings: list[str] = self._pool.apply_async(_load, (module, *arguments)).get(_TIMEOUT_SECONDS)

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.terminate()

    def answering(self, setting: str, tokens: int, cold: bool) -> Callable[[list[int]], Run]:
        return lambda prompt: self._pool.apply_async(_answer, (setting, prompt, tokens, cold)).get(
            _TIMEOUT_SECONDS
        )


def _load(module: str, *arguments: object) -> list[str]:
    peer = importlib.import_module(f"benchmarks.peers.{module}")
    _loaded.append(peer.Runner(*arguments))
    return list(peer.SETTINGS)


def _answer(*arguments: object) -> Run:
    run: Run = _loaded[0].answer(*arguments)
    return run
