"""Times rounds with the kernels stubbed, in whichever foredraft this Python has. One line in, one line out.

The planner is told that passes cost what a 4B model's would on an H100, so that it drafts as it would there.
"""

import json
import sys
import time
from typing import Any

from foredraft import Drafter, Engine, Frontier, Guess, Sampling, Speculation
from foredraft.backends.native import _kernels
from foredraft.decoding.planning.costs import PassCosts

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
    def observe(self, rows: int, context: int, sequences: int, seconds: float) -> None:
        super().observe(rows, context, sequences, self.seconds(rows, context, sequences))


def _top_k(processor: Any, logits: Any, rows: Any, ids: Any, values: Any) -> None:
    ids.fill(_TOKEN)
    values.fill(0)


def load(model: str) -> Engine:
    engine = Engine.load(model, _Informed(), "native", threads=1, cache_tokens=20_000)
    engine.core.planner.costs = _GpuCosts(0.0027, 0.00002, 0, {16: 0.003, 64: 0.0035, 256: 0.005})
    stubs: Any = _kernels
    stubs.Program.run_sequences = stubs.Program.run_rows = lambda *arguments: None
    stubs.CacheMemory.move_slots = lambda *arguments: None
    stubs.Processor.top_k = _top_k
    return engine


def time_rounds(engine: Engine, requests: int, policy: str) -> dict[str, float]:
    """From the last request's first token to the first one's last."""
    sampling, speculation = Sampling(0, max_tokens=200, ignore_eos=True), Speculation(policy, ngram=False)
    prompts = [[1000 + number] * 200 for number in range(requests)]
    batch = [engine.requests(prompt, [sampling], speculation, None)[0] for prompt in prompts]
    chunks = engine.shared.run(batch)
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


if __name__ == "__main__":
    loaded = load(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(time_rounds(loaded, *json.loads(line))), flush=True)
