"""Decoding beside the peers. Each prompt goes to every contender before the next is begun."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from benchmarks.common import (
    AUTO,
    LARGE,
    PLAIN,
    SMALL,
    Bandwidth,
    Options,
    Result,
    Run,
    bytes_read,
    encoded,
    speed,
)
from benchmarks.peers.process import Peer
from foredraft import Engine, Sampling, Speculation, Stats

MAX_TOKENS = 128


@dataclass(frozen=True)
class Contender:
    answer: Callable[[list[int]], Run]
    cold: bool  # whether it reads each prompt afresh, so that its prompt time counts
    every: int = 1


def measure_q8(options: Options) -> Result:
    return _race(options, "q8")


def measure_bf16(options: Options) -> Result:
    return _race(options, "bf16")


def _race(options: Options, weights: str) -> Result:
    engine = Engine.load(LARGE, SMALL, weights=weights, threads=options.threads)
    stats: defaultdict[str, list[Stats]] = defaultdict(list)

    def ours(name: str, temperature: float, speculation: Speculation, cold: bool) -> dict[str, Contender]:
        def answer(prompt: list[int]) -> Run:
            if cold:
                engine.clear_cache()
            reply = engine.generate(prompt, Sampling(temperature, seed=7, max_tokens=MAX_TOKENS), speculation)
            stats[name].append(reply.stats)
            return Run.of(reply)

        return {name: Contender(answer, cold)}

    contenders = ours("plain", 0, PLAIN, True) | ours("speculative", 0, AUTO, weights == "q8")
    trials: Result = {}
    bundled = encoded(engine)
    with ExitStack() as stack:
        if weights == "q8":
            contenders |= ours("plain at 0.7", 0.7, PLAIN, False) | ours(
                "speculative at 0.7", 0.7, AUTO, False
            )
        if weights == "q8" and options.openvino and options.peers_every:
            peer = stack.enter_context(Peer("openvino_peer", options.threads, *options.openvino))
            trials = _try_settings(peer, [bundled[2], bundled[4]], 48)
            for plain in (True, False):
                best = max(
                    (name for name in trials if name.startswith("plain") == plain), key=trials.__getitem__
                )
                answer = peer.answering(best, MAX_TOKENS, plain)
                contenders[f"OpenVINO, {best}"] = Contender(answer, plain, options.peers_every)
        if weights == "bf16" and options.peers_every:
            peer = stack.enter_context(Peer("transformers_peer", options.threads, LARGE, SMALL))
            trials = _try_settings(peer, [bundled[2], bundled[4]], 24)
            best = max(trials, key=trials.__getitem__)
            answer = peer.answering(best, MAX_TOKENS, True)
            contenders[f"transformers, {best}"] = Contender(answer, True, options.peers_every)

        prompts = encoded(engine, options.prompts)
        runs: dict[str, dict[int, Run]] = {name: {} for name in contenders}
        bandwidth, readings = Bandwidth(options.threads), []
        for index, prompt in enumerate(prompts):
            readings.append(bandwidth.measure())
            for name, contender in contenders.items():
                if index % contender.every == 0:
                    time.sleep(0.1)  # lets the last contender's threads stop spinning
                    runs[name][index] = contender.answer(prompt)
            print(
                index + 1, {name: round(speed(done.values()), 2) for name, done in runs.items()}, flush=True
            )

    return {
        "contenders": {name: _summary(name, runs, prompts, contenders[name].cold) for name in contenders},
        "peer_settings_tried": trials,
        "round": _round(stats["speculative"]),
        "plain_gb_per_second": _bytes_read(engine, stats["plain"])
        / sum(s.decode_seconds for s in stats["plain"])
        / 1e9,
        "read_gb_per_second": {"median": median(readings) / 1e9, "best": max(readings) / 1e9},
    }


def _try_settings(peer: Peer, prompts: list[list[int]], tokens: int) -> dict[str, float]:
    return {setting: speed(map(peer.answering(setting, tokens, False), prompts)) for setting in peer.settings}


def _summary(name: str, runs: dict[str, dict[int, Run]], prompts: list[list[int]], cold: bool) -> Result:
    """Ratios are over the prompts that this contender answered."""
    own = runs[name]
    plain = runs["plain at 0.7" if name.endswith("at 0.7") else "plain"]
    summary = {
        "prompts": len(own),
        "tokens_per_second": speed(own.values()),
        "over_our_plain": speed(own.values()) / speed(plain[index] for index in own),
        "our_speculative_over_it": speed(runs["speculative"][index] for index in own) / speed(own.values()),
        "same_ids_as_our_plain": sum(run.token_ids == plain[index].token_ids for index, run in own.items()),
    }
    if cold:
        waiting = sum(run.first_token_seconds for run in own.values())
        summary["prompt_tokens_per_second"] = sum(len(prompts[index]) for index in own) / waiting
        summary["request_seconds"] = waiting + sum(run.decode_seconds for run in own.values())
    return summary


def _round(stats: list[Stats]) -> Result:
    rounds = sum(each.rounds for each in stats)
    phases = {phase: sum(each.seconds[phase] for each in stats) for phase in ("draft", "verify", "sample")}
    phases["other"] = sum(each.decode_seconds for each in stats) - sum(phases.values())
    return {
        "tokens": sum(each.output_tokens - 1 for each in stats) / rounds,
        "rows": 1 + sum(each.drafted for each in stats) / rounds,
        "draft_passes": sum(each.draft_passes for each in stats) / rounds,
        "milliseconds": {phase: 1000 * seconds / rounds for phase, seconds in phases.items()},
        "accepted_by": sum((each.accepted_by for each in stats), Counter[str]()),
    }


def _bytes_read(engine: Engine, plain: Iterable[Stats]) -> int:
    target = engine.target
    contexts = [each.prompt_tokens + step for each in plain for step in range(1, each.output_tokens)]
    return sum(bytes_read(target, context) for context in contexts)
