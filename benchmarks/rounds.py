"""Times the Python in a round, with the kernels stubbed.

The planner is told that passes cost what a 4B model's would on an H100, so that it drafts as it would there.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.common import SMALL, Options, Result, interleave
from foredraft import Drafter, Engine, Frontier, Guess, Sampling, Speculation
from foredraft.backends.native import _kernels
from foredraft.decoding.planning.costs import PassCosts

_CASES = {"plain": (1, "off"), "drafted": (1, "auto"), "32 plain": (32, "off"), "32 drafted": (32, "auto")}
_REPEATS = 7
_TOKEN = 260  # which the stubbed model always chooses


class _Informed(Drafter):
    """Wrong at every fourth position. At every other one, it ranks a decoy before the right token."""

    name = "informed"

    def propose(self, frontier: Frontier) -> list[Guess | None]:
        places = (len(tree.request.tokens) + node.depth for tree, nodes in frontier for node in nodes)
        return [self._guess(place) for place in places]

    def _guess(self, place: int) -> Guess:
        if place % 4 == 0:
            return Guess([_TOKEN + 1], [0.9])
        return Guess([_TOKEN + 1, _TOKEN], [0.5, 0.4]) if place % 2 else Guess([_TOKEN], [0.9])


class _GpuCosts(PassCosts):
    follows_clock = False

    def observe(self, rows: int, context: int, sequences: int, seconds: float) -> None:
        super().observe(rows, context, sequences, self.seconds(rows, context, sequences))


def _top_k(processor: Any, logits: Any, rows: Any, ids: Any, values: Any) -> None:
    ids.fill(_TOKEN)
    values.fill(0)


@contextmanager
def _stubbed_engine() -> Iterator[Engine]:
    def skip(*arguments: Any) -> None:
        pass

    with (
        Engine.load(SMALL, _Informed(), "native", threads=1, cache_tokens=20_000) as engine,
        patch.multiple(_kernels.Program, run_sequences=skip, run_rows=skip),
        patch.object(_kernels.CacheMemory, "move_slots", skip),
        patch.object(_kernels.Processor, "top_k", _top_k),
    ):
        engine.core.planner.costs = _GpuCosts(0.0027, 0.00002, 0, {16: 0.003, 64: 0.0035, 256: 0.005})
        yield engine


def time_rounds(engine: Engine, requests: int, policy: str) -> dict[str, float]:
    """From the last request's first token to the first one's last."""
    sampling, speculation = Sampling(0, max_tokens=200, ignore_eos=True), Speculation(policy, ngram=False)
    prompts = [[1000 + number] * 200 for number in range(requests)]
    batch = [engine.request(prompt, sampling, speculation) for prompt in prompts]
    chunks = engine.run(batch)
    for _ in chunks:
        if all(request.stats.output_tokens for request in batch):
            break
    stats = batch[0].stats
    start, rounds, drafted = time.perf_counter(), stats.rounds, stats.drafted
    for _, chunk in chunks:
        if chunk.reply:
            break
    seconds, rounds = time.perf_counter() - start, stats.rounds - rounds
    chunks.close()
    return {"ms": 1e3 * seconds / rounds, "rows": 1 + (stats.drafted - drafted) / rounds}


def measure(options: Options) -> Result:
    with _stubbed_engine() as engine:
        cases = {name: partial(time_rounds, engine, *case) for name, case in _CASES.items()}
        runs = interleave(cases, _REPEATS)
    return {name: {key: median(run[key] for run in own) for key in own[0]} for name, own in runs.items()}
