"""Trained heads: beside the other drafters, under hot acceptance, and on a long prompt."""

import warnings
from collections.abc import Mapping
from functools import partial

from benchmarks.common import AUTO, MEDIUM, PLAIN, SMALL, Options, Result, Run, encoded, interleave, speed
from foredraft import Engine, Reply, Sampling, Speculation

GREEDY, SEEDED = Sampling(0, max_tokens=128), Sampling(0.8, seed=7, max_tokens=128)
ALONE = Speculation(ngram=False)
SIXTEEN_ROWS = Speculation("fixed", depth=3, width=5, max_rows=16, ngram=False)

Ways = Mapping[str, tuple[Engine, Speculation]]


def measure(options: Options) -> Result:
    if options.head is None:
        raise SystemExit(f"the heads section needs --head, a head trained for {MEDIUM}")
    warnings.filterwarnings("ignore", 'acceptance="hot"')
    head, small = (Engine.load(MEDIUM, draft, threads=options.threads) for draft in (options.head, SMALL))
    prompts = encoded(head, options.prompts)
    drafters = {
        "head": (head, ALONE),
        "head, 16 rows": (head, SIXTEEN_ROWS),
        "head, hot": (head, Speculation(ngram=False, acceptance="hot")),
        "head and n-grams": (head, AUTO),
        "135M": (small, ALONE),
        "135M and n-grams": (small, AUTO),
        "n-grams": (Engine.load(MEDIUM, threads=options.threads), AUTO),
    }
    long_prompt = [token for prompt in encoded(head) for token in prompt[1:]] * 3
    long_prompt = long_prompt[: 4000 - len(prompts[0])] + prompts[0]
    only_head = {"head": drafters["head"]}
    return {
        "greedy": _versus_plain(head, drafters, prompts, GREEDY, 1),
        "seeded": _versus_plain(head, only_head, prompts, SEEDED, 1),
        "4,000-token prompt": _versus_plain(
            head, only_head, [long_prompt], Sampling(0, max_tokens=128, ignore_eos=True), 4
        ),
    }


def measure_mtp(options: Options) -> Result:
    if options.mtp is None:
        raise SystemExit(f"the mtp section needs --mtp, an MTP head trained for {SMALL}")
    engine = Engine.load(SMALL, options.mtp, threads=options.threads)
    ways = {
        "head": (engine, ALONE),
        "head, 16 rows": (engine, SIXTEEN_ROWS),
        "head and n-grams": (engine, AUTO),
    }
    return _versus_plain(engine, ways, encoded(engine, options.prompts), GREEDY, 1)


def _versus_plain(
    engine: Engine, ways: Ways, prompts: list[list[int]], sampling: Sampling, repeats: int
) -> Result:
    """Engines keep their prefix caches, so that prompt time is not spent again for each way."""
    ways = {"plain": (engine, PLAIN), **ways}
    replies: dict[str, list[Reply]] = {name: [] for name in ways}
    for prompt in prompts:
        runs = {name: partial(engine.generate, prompt, sampling, way) for name, (engine, way) in ways.items()}
        for name, answers in interleave(runs, repeats).items():
            replies[name] += answers
    plain = replies["plain"]
    return {
        name: {
            "tokens_per_second": speed(map(Run.of, own)),
            "speedup": speed(map(Run.of, own)) / speed(map(Run.of, plain)),
            "tokens_per_round": sum(r.stats.output_tokens - 1 for r in own)
            / sum(r.stats.rounds for r in own),
            "replies": len(own),
            "same_ids": sum(a.token_ids == b.token_ids for a, b in zip(own, plain, strict=True)),
        }
        for name, own in replies.items()
    }
