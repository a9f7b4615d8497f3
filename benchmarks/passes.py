"""The cost of a target pass by rows and context, and of a prompt by its length."""

from functools import partial
from statistics import median
from typing import Any

from benchmarks.common import LARGE, PLAIN, Bandwidth, Options, Result, bytes_read, encoded, interleave, timed
from foredraft import Engine, Sampling
from foredraft.decoding.protocols import Rows

ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32)


def pass_costs(engine: Engine, context: list[int], bandwidth: Bandwidth, repeats: int) -> Result:
    target = engine.target
    engine.generate([*context, 0], Sampling(max_tokens=1), PLAIN)
    sequence = target.open(context)
    assert sequence.length == len(context) and target.reserve(sequence, len(context) + max(ROWS))

    def verify(rows: int) -> None:
        parents = [-1, *(row // 2 for row in range(rows - 1))]  # a binary tree
        target.extend([Rows(sequence, context[:rows], parents, range(rows))])
        target.keep(sequence, [])

    ways: dict[Any, Any] = {rows: partial(timed, partial(verify, rows)) for rows in ROWS}
    measured = interleave({"bandwidth": bandwidth.measure, **ways}, repeats)
    target.release(sequence)
    read = bytes_read(target, len(context)) / median(measured[1])
    return {
        "milliseconds": {rows: 1000 * median(measured[rows]) for rows in ROWS},
        "one_row_gb_per_second": read / 1e9,
        "read_gb_per_second": {
            "median": median(measured["bandwidth"]) / 1e9,
            "best": max(measured["bandwidth"]) / 1e9,
        },
    }


def measure(options: Options) -> Result:
    bandwidth, result = Bandwidth(options.threads), {}
    for weights, contexts in (("q8", (256, 2048)), ("bf16", (256,)), ("q4", (256,))):
        engine = Engine.load(LARGE, weights=weights, threads=options.threads)
        text = [token for prompt in encoded(engine) for token in prompt] * 3
        for context in contexts:
            result[f"{weights}, {context} tokens"] = pass_costs(engine, text[:context], bandwidth, repeats=5)
    return result
