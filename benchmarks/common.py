"""What the sections of the benchmark share."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft import Engine, Reply, Speculation
from foredraft.backends.native.kv_cache import bytes_per_token
from foredraft.backends.native.memory import reserve
from foredraft.backends.native.processor import open_processor
from foredraft.backends.runners.target import TargetRunner
from foredraft.jobs.bench.compare import BUNDLED
from foredraft.jobs.prompt_file import read_prompts

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
PLAIN, AUTO = Speculation(policy="off"), Speculation()

Result = dict[str, Any]


@dataclass(frozen=True)
class Options:
    prompts: Path
    threads: int
    openvino: tuple[Path, Path] | None
    head: Path | None
    mtp: Path | None
    drafters: list[Path]
    peers_every: int
    release: Path | None
    gguf: Path | None
    llama_cpp: Path | None
    ollama: Path | None
    ik_bench: Path | None
    ik_server: Path | None
    foreign: tuple[Path, Path] | None


@dataclass(frozen=True)
class Run:
    """One prompt answered. Decoding is timed from the first token to the last."""

    token_ids: list[int]
    decoded: int
    decode_seconds: float
    first_token_seconds: float

    @classmethod
    def of(cls, reply: Reply) -> "Run":
        stats = reply.stats
        return cls(reply.token_ids, stats.output_tokens - 1, stats.decode_seconds, stats.first_token_seconds)


def bytes_read(target: object, context: int) -> int:
    """By a pass of a native target, after this many tokens."""
    assert isinstance(target, TargetRunner)
    return target.weight_bytes + context * bytes_per_token(target.config)


def speed(runs: Iterable[Run]) -> float:
    runs = list(runs)
    return sum(run.decoded for run in runs) / sum(run.decode_seconds for run in runs)


def encoded(engine: Engine, path: Path = BUNDLED) -> list[list[int]]:
    return [engine.encode(record.messages) for record in read_prompts(path)]


def is_short(messages: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a prompt is under 1,000 characters."""
    return len(messages[0]["content"]) < 1000


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleave(ways: Mapping[Any, Callable[[], Any]], repeats: int) -> dict[Any, list[Any]]:
    """Runs each way in turn, forwards then backwards, so that a drifting machine treats all alike."""
    results: dict[Any, list[Any]] = {name: [] for name in ways}
    for repeat in range(repeats):
        for name in list(ways)[:: -1 if repeat % 2 else 1]:
            results[name].append(ways[name]())
    return results


class Bandwidth:
    """Reads a block far larger than any cache, on the engine's own threads and kind of pages."""

    def __init__(self, threads: int) -> None:
        self._processor = open_processor(threads)
        self._block = reserve(1 << 30)
        self._block[:] = 1

    def measure(self) -> float:
        """Bytes a second, at the best of several prefetch distances."""

        def seconds(distance: int) -> float:
            return timed(lambda: self._processor.read(self._block, distance))

        return len(self._block) / min(map(seconds, (0, 128, 1024, 4096)))
