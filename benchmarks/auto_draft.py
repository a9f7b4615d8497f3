"""What a user gets with no draft flag: the gain through the server, and the cases where there is least."""

import time
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import openai

from benchmarks.common import AUTO, MEDIUM, PLAIN, SMALL, Options, Result, encoded
from benchmarks.server import serving
from benchmarks.turns import Way, take_turns
from foredraft import Engine, Sampling, Speculation
from foredraft.decoding.core import Core
from foredraft.jobs.prompt_file import read_prompts

NO_SIBLING = "HuggingFaceTB/SmolLM3-3B"
CHINESE = [
    "请用中文写一段话，介绍杭州西湖的四季风景。",  # noqa: RUF001
    "为什么海水是咸的？请用中文解释。",  # noqa: RUF001
    "请用中文说明怎样做番茄炒蛋。",
    "用中文讲一个关于老木匠的小故事。",
]
DIRECT = {"enable_thinking": False}  # SmolLM3 would otherwise reason in English


def measure_serve(options: Options) -> Result:
    """Each way has a prefix cache of its own, which holds only the template's default system message."""
    ways = {"plain": {"speculation": {"policy": "off"}}, "default": {}}
    totals = {way: Counter[str]() for way in ways}
    with serving(options, NO_SIBLING, "--weights", "q4") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def answer(way: str, messages: Any, max_tokens: int = 128) -> tuple[list[str], dict[str, float]]:
            fields: Any = {"model": NO_SIBLING, "max_tokens": max_tokens, "temperature": 0, "stream": True}
            extra = {"cache_salt": way, "stream_options": {"include_drafts": True}, **ways[way]}
            start, arrivals, pieces = time.perf_counter(), [], []
            for chunk in client.chat.completions.create(messages=messages, extra_body=extra, **fields):
                if drafts := (last := chunk.choices[0].model_extra).get("round"):
                    arrivals.append(time.perf_counter())
                    pieces += drafts["pieces"]
            times = {"decode_seconds": arrivals[-1] - arrivals[0], "seconds": arrivals[-1] - start}
            return pieces, times | {"decoded": len(pieces) - 1, "rounds": last["speculation"]["rounds"]}

        for way in ways:
            answer(way, [{"role": "user", "content": "?"}], 1)
        same = []
        for index, record in enumerate(read_prompts(options.prompts)):
            replies = {way: answer(way, record.messages) for way in list(ways)[:: -1 if index % 2 else 1]}
            same.append(replies["plain"][0] == replies["default"][0])
            for way, (_, counts) in replies.items():
                totals[way].update(counts)
    plain, default = totals.values()
    return {
        "prompts": len(same),
        "same_tokens": sum(same),
        "speedup": plain["decode_seconds"] / default["decode_seconds"],
        "request_speedup": plain["seconds"] / default["seconds"],
        "tokens_per_round": default["decoded"] / default["rounds"],
        "totals": totals,
    }


def _request_speedup(
    engine: Engine, batches: Sequence[list[list[int]]], sampling: Sampling, speculation: Speculation = AUTO
) -> float:
    """Each batch is answered once in each way, cold, so that no drafter has learnt its replies."""
    plain_core = Core(engine.target, [], deepcopy(engine.core.planner.costs), engine.core.scheduler.max_batch)
    plain, drafted = ways = Way(plain_core, PLAIN, 1), Way(engine.core, speculation, 2)
    for index, batch in enumerate(batches):
        engine.clear_cache()
        take_turns(ways[:: -1 if index % 2 else 1], engine, batch, replace(sampling, seed=index))
    return plain.seconds / drafted.seconds


def worst_cases(options: Options, model: str, weights: str | None, repeats: int) -> Result:
    """A quick model is given more `repeats`, since its times are noisier."""
    engine = Engine.load(model, "auto", weights=weights, threads=options.threads)
    short = [
        engine.encode(record.messages, DIRECT)
        for record in read_prompts(options.prompts)
        if len(str(record.messages)) < 1000
    ]
    chinese = [engine.encode([{"role": "user", "content": text}], DIRECT) for text in CHINESE]
    text = [token for prompt in encoded(engine, options.prompts) for token in prompt]
    long, sixteen = (text * 4000)[:4000], (short * 16)[:16]
    greedy, hot = Sampling(0, max_tokens=64), Sampling(1.5, max_tokens=64)
    cases: dict[str, tuple[Any, ...]] = {
        "short prompts": ([[prompt] for prompt in short[:: 4 // min(repeats, 4)]], greedy),
        "Chinese": ([[prompt] for prompt in chinese * repeats], greedy),
        "temperature 1.5": ([[prompt] for prompt in short[1::2] * repeats], hot),
        "sixteen at once": ([sixteen] * repeats, greedy),
        "4,000 tokens, then five": ([[long]] * min(repeats, 2), Sampling(0, max_tokens=5, ignore_eos=True)),
        "noise: plain against itself": ([[prompt] for prompt in short[: 2 * repeats]], greedy, PLAIN),
    }
    return {"draft": engine.setup.draft} | {
        name: _request_speedup(engine, *case) for name, case in cases.items()
    }


def measure_worst(options: Options) -> Result:
    return worst_cases(options, NO_SIBLING, "q4", 1)


def measure_small(options: Options) -> Result:
    return {model: worst_cases(options, model, None, repeats) for model, repeats in ((SMALL, 8), (MEDIUM, 4))}
