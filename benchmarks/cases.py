"""Best and worst cases, each as a ratio to plain decoding."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.common import (
    AUTO,
    LARGE,
    MEDIUM,
    PLAIN,
    SMALL,
    Options,
    Result,
    Run,
    encoded,
    interleave,
    speed,
    timed,
)
from foredraft import Engine, Sampling, Speculation

GREEDY = Sampling(0, max_tokens=128)
RENAMED_FILE = Path(__file__).with_name("inventory.txt").read_text("utf-8")
RENAME = (
    f"```python\n{RENAMED_FILE}```\n\n"
    "Rewrite this whole file with the function `total_value` renamed to `stock_worth` everywhere. "
    "Change nothing else."
)


def _versus_plain(
    engine: Engine, prompts: list[list[int]], sampling: Sampling, drafting: Speculation, repeats: int
) -> Result:
    def answer(prompt: list[int], speculation: Speculation) -> Run:
        return Run.of(engine.generate(prompt, sampling, speculation))

    plain: list[Run] = []
    drafted: list[Run] = []
    for prompt in prompts:
        runs = interleave({way: partial(answer, prompt, way) for way in (PLAIN, drafting)}, repeats)
        plain, drafted = plain + runs[PLAIN], drafted + runs[drafting]
    return {
        "speedup": speed(drafted) / speed(plain),
        "plain_tokens_per_second": speed(plain),
        "tokens": sum(run.decoded for run in plain),
        "same_ids": all(a.token_ids == b.token_ids for a, b in zip(plain, drafted, strict=True)),
    }


def _rename(engine: Engine) -> Result:
    prompt, sampling = engine.encode([{"role": "user", "content": RENAME}]), Sampling(0, max_tokens=600)
    drafting = Speculation(ngram=False, prediction=RENAMED_FILE)
    text = engine.generate(prompt, sampling, drafting).text
    return _versus_plain(engine, [prompt], sampling, drafting, 1) | {
        "renamed_correctly": RENAMED_FILE.replace("total_value", "stock_worth") in text
    }


def _eight_at_once(engine: Engine, prompts: list[list[int]]) -> Result:
    engine.generate_batch(prompts, Sampling(max_tokens=2))  # so that prompt time is left out
    seconds = interleave(
        {way: partial(timed, partial(engine.generate_batch, prompts, GREEDY, way)) for way in (PLAIN, AUTO)},
        4,
    )
    return {"speedup": sum(seconds[PLAIN]) / sum(seconds[AUTO])}


def _beside_a_busy_process(engine: Engine, one_thread: Engine, prompt: list[int]) -> Result:
    def busy(run: Callable[[], Run]) -> Run:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                return run()
            finally:
                neighbour.kill()

    def answer(engine: Engine) -> Run:
        return Run.of(engine.generate(prompt, GREEDY, PLAIN))

    ways = {
        "alone": partial(answer, engine),
        "busy": partial(busy, partial(answer, engine)),
        "one thread": partial(answer, one_thread),
    }
    return {name: speed(runs) for name, runs in interleave(ways, 3).items()}


def measure(options: Options) -> Result:
    load = partial(Engine.load, threads=options.threads)
    engine = load(SMALL, MEDIUM)
    prompts, story = encoded(engine, options.prompts), encoded(engine)[:1]
    long_story = Sampling(0.8, seed=7, max_tokens=256, ignore_eos=True)
    result = {
        "360M drafting for 135M": _versus_plain(engine, prompts, GREEDY, AUTO, 1),
        "360M drafting for 135M, no n-grams": _versus_plain(
            engine, prompts[::4], GREEDY, Speculation(ngram=False), 2
        ),
        "n-grams on a story, 135M": _versus_plain(load(SMALL), story, long_story, AUTO, 16),
        "135M beside a busy process, tokens a second": _beside_a_busy_process(
            engine, Engine.load(SMALL, threads=1), story[0]
        ),
    }
    engine = load(LARGE)
    result["n-grams on a story, 1.7B"] = _versus_plain(engine, story, Sampling(0, max_tokens=128), AUTO, 2)
    result["a rename, with a prediction"] = _rename(engine)
    result["eight requests at once"] = _eight_at_once(
        load(LARGE, SMALL), prompts[:: max(len(prompts) // 8, 1)][:8]
    )
    return result
