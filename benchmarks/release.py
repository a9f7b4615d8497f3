"""This code beside any other commit, a request at a time. Each runs in a process of its own.

Other rounding gives other replies, so the tokens are counted beside the seconds.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from benchmarks.cases import RENAME, RENAMED_FILE
from benchmarks.common import LARGE, SMALL, Options, Result, is_short
from benchmarks.peers.worker import Job, open_worker
from foredraft.checkpoints.checkpoint import Checkpoint, Description
from foredraft.jobs.bench.compare import BUNDLED
from foredraft.jobs.prompt_file import read_prompts

_REPLY = {"max_tokens": 128}


def measure_q8(options: Options) -> Result:
    prompts = [record.messages for record in read_prompts(options.prompts)]
    short = list(filter(is_short, prompts))
    rename = [{"role": "user", "content": RENAME}]
    with _workers(options, {"model": LARGE, "draft": SMALL, "weights": "q8"}) as race:
        return {
            "prefill of 500 tokens": race(_prefills()),
            "short requests": race([([prompt], _REPLY, {}) for prompt in short]),
            "long requests": race([([prompt], _REPLY, {}) for prompt in prompts if prompt not in short]),
            "eight at once": race([(prompts[:: max(len(prompts) // 8, 1)][:8], _REPLY, {})]),
            "rewriting from a prediction": race(
                [([rename], {"max_tokens": 600}, {"prediction": RENAMED_FILE})]
            ),
        }


def measure_q4(options: Options) -> Result:
    return _drafted_and_plain(options, {"model": LARGE, "draft": SMALL, "weights": "q4"})


def measure_q4_k_m(options: Options) -> Result:
    if options.gguf is None:
        raise SystemExit("this section needs --gguf")
    files = {"model": options.gguf / "1.7B-Q4_K_M.gguf", "draft": options.gguf / "135M-Q8_0.gguf"}
    return _drafted_and_plain(options, files)


def measure_vision(options: Options) -> Result:
    """SmolVLM's first token: from GGUF with a projector today, and from safetensors in the release."""
    from benchmarks.vision import MODEL, asking_for  # it needs Pillow

    if options.gguf is None:
        raise SystemExit("this section needs --gguf")
    files = {"model": options.gguf / "SmolVLM-256M-Instruct-Q8_0.gguf"}
    jobs: list[Job] = [
        ([asking_for(x)], {"max_tokens": 1}, {}) for x in ("GARDEN", "WINDOW", "BRIDGE", "MARKET")
    ]
    with _workers(options, {"model": MODEL}, files) as race:
        return {"with the loading of the tower": race(jobs[:1]), "later pictures": race(jobs[1:])}


def _drafted_and_plain(options: Options, models: Mapping[str, Any]) -> Result:
    prompts = [record.messages for record in read_prompts(options.prompts)]
    short = list(filter(is_short, prompts))
    plainly = {"max_tokens": 48, "ignore_eos": True}, {"policy": "off"}
    with _workers(options, models) as race:
        return {
            "short requests": race([([prompt], _REPLY, {}) for prompt in short]),
            "plain decoding": race([([prompt], *plainly) for prompt in short]),
            "prefill of 500 tokens": race(_prefills()),
            # A batch of plain requests, with prompts of one token, takes a row for each in every pass.
            **{
                f"passes of {rows} rows": race([([[100 + row] for row in range(rows)], *plainly)] * 4)
                for rows in (6, 8)
            },
        }


def _prefills() -> list[Job]:
    text = " ".join(record.messages[0]["content"] for record in read_prompts(BUNDLED))
    ids = Checkpoint(Description(LARGE)).tokenizer.encode(text)
    return [([ids[at : at + 500]], {"max_tokens": 1}, {}) for at in (0, 500, 1000)]


@contextmanager
def _workers(
    options: Options, models: Mapping[str, Any], only_today: Mapping[str, Any] = {}
) -> Iterator[Callable[[Sequence[Job]], Result]]:
    if options.release is None:
        raise SystemExit("this section needs --release, the Python of an environment that has one installed")
    arguments = {**models, "threads": options.threads}
    with (
        open_worker(arguments, options.release) as release,
        open_worker({**arguments, **only_today}) as today,
    ):
        workers = {"release": release, "today": today}

        def race(jobs: Sequence[Job]) -> Result:
            runs: dict[str, list[dict[str, float]]] = {name: [] for name in workers}
            for index, job in enumerate(jobs):
                for name in list(workers)[:: -1 if index % 2 else 1]:
                    runs[name].append(workers[name](job))
            result = {name: _compare(own, runs["release"]) for name, own in runs.items()}
            print(json.dumps(result), flush=True)
            return result

        yield race


def _compare(own: Sequence[dict[str, float]], release: Sequence[dict[str, float]]) -> Result:
    ours, theirs = Counter[str](), Counter[str]()
    for run, released in zip(own, release, strict=True):
        ours.update(run)
        theirs.update(released)
    result = {**ours, "jobs": len(own), "peak_gb": max(run["peak_gb"] for run in own)}
    result["speedup"] = theirs["seconds"] / ours["seconds"]
    if ours["decode_seconds"]:
        ours_rate, their_rate = ((x["tokens"] - len(own)) / x["decode_seconds"] for x in (ours, theirs))
        result["decoding_speedup"] = ours_rate / their_rate
    return result
