"""The torch back end on the CPU, beside transformers' own `generate` with the same weights."""

import time
import warnings
from collections.abc import Callable

from benchmarks.common import AUTO, LARGE, PLAIN, SMALL, Options, Result, Run, encoded, speed
from benchmarks.peers.process import Peer
from foredraft import Engine, Sampling, Speculation

# PyTorch reads a prompt slowly on a CPU, in bfloat16 above all, so the race takes the shortest ones.
PROMPTS, MAX_TOKENS = 5, 48


def measure_float32(options: Options) -> Result:
    return _race(options, "float32")


def measure_bfloat16(options: Options) -> Result:
    return _race(options, "bfloat16")


def _load(model: str, draft: str, dtype: str, options: Options) -> Engine:
    warnings.filterwarnings("ignore", "on the torch back end")
    return Engine.load(model, draft, "torch", dtype, options.threads, device="cpu")


def _race(options: Options, dtype: str) -> Result:
    engine = _load(LARGE, SMALL, dtype, options)

    def ours(speculation: Speculation) -> Callable[[list[int]], Run]:
        return lambda prompt: Run.of(engine.generate(prompt, Sampling(0, max_tokens=MAX_TOKENS), speculation))

    with Peer("transformers_peer", options.threads, LARGE, SMALL) as peer:
        trial, plain = min(encoded(engine), key=len), f"plain, {dtype}"
        assisted = [name for name in peer.settings if name.endswith(dtype) and name != plain]
        trials = {name: speed([peer.answering(name, 24, False)(trial)]) for name in assisted}
        best = max(trials, key=trials.__getitem__)
        ways = {"drafted": ours(AUTO), "plain": ours(PLAIN)}
        ways |= {f"transformers, {name}": peer.answering(name, MAX_TOKENS, True) for name in (plain, best)}
        runs: dict[str, list[Run]] = {name: [] for name in ways}
        for index, prompt in enumerate(sorted(encoded(engine, options.prompts), key=len)[:PROMPTS]):
            for name in list(ways)[:: -1 if index % 2 else 1]:
                time.sleep(0.3)  # lets the last contender's threads stop spinning
                runs[name].append(ways[name](prompt))
            print(index + 1, {name: round(speed(done), 2) for name, done in runs.items()}, flush=True)
    return {
        "assisted_settings_tried": trials,
        "tokens_per_second": {name: speed(own) for name, own in runs.items()},
        "same_ids_as_our_plain": {name: _same(own, runs["plain"]) for name, own in runs.items()},
    }


def measure_rounding(options: Options) -> Result:
    """How often drafts change the text. The model drafts for itself, so that most passes have many rows."""
    result = {}
    for dtype in ("float32", "bfloat16"):
        engine = _load(SMALL, SMALL, dtype, options)
        prompts = sorted(encoded(engine, options.prompts), key=len)[:12]
        plain, drafted = (
            [Run.of(engine.generate(prompt, Sampling(0, max_tokens=MAX_TOKENS), way)) for prompt in prompts]
            for way in (PLAIN, Speculation("fixed", depth=4))
        )
        result[dtype] = {"replies": len(prompts), "same_ids": _same(plain, drafted)}
    return result


def _same(runs: list[Run], others: list[Run]) -> int:
    return sum(a.token_ids == b.token_ids for a, b in zip(runs, others, strict=True))
