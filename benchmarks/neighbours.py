"""What the heaviest request of each kind does to `/health`, to a short request and to a running stream."""

import base64
import io
import json
import random
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from typing import Any

import psutil

from benchmarks.common import MEDIUM, SMALL, Options, Result
from benchmarks.server import serving

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONTEXT = 8192  # SmolLM2's
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
CLIENTS = 16  # that send one kind's requests at once

Post = tuple[str, dict[str, Any]]  # a path and a body


def _asking(**fields: Any) -> Post:
    return CHAT, {"messages": [{"role": "user", "content": "Go on."}], "max_tokens": 4, **fields}


def _requests() -> dict[str, Post]:
    def calling(count: int) -> Post:
        return _asking(messages=[{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * count}])

    digits = " ".join(str(number * 7919 % 10007) for number in range(60_000))[: 32 * CONTEXT]
    wide = {"properties": {f"key{index}": {"type": "string"} for index in range(1000)}}
    nested = {"properties": {"a": {"type": "string", "pattern": "^[a-z]{1,200}$"}}}
    tools = [{"function": {"name": f"f{index}", "parameters": nested}} for index in range(128)]
    rules = (
        "root ::= r0\n" + "".join(f'r{at} ::= "{at}" | "a" r{at + 1}\n' for at in range(700)) + 'r700 ::= "b"'
    )
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 1024]
    filling = [100 + index % 5000 for index in range(CONTEXT - 600)]  # the stream needs the rest
    return {
        "a prediction of 262,144 characters, n=16": _asking(
            n=16, prediction={"type": "content", "content": digits}
        ),
        "8 MB of one-token prompts": (COMPLETIONS, {"prompt": [[1]] * 2_000_000}),
        "499,000 token ids": (COMPLETIONS, {"prompt": [12345] * 499_000}),
        "8 MB of escaped text": (COMPLETIONS, {"prompt": '"\\' * 2_000_000}),
        "100,000 earlier calls": calling(100_000),
        "2,048 earlier calls": calling(2048),
        "99,000 unknown fields": _asking(**dict.fromkeys(map("field{}".format, range(99_000)), 1)),
        "49,000 input items": ("/v1/responses", {"input": [{"role": "user", "content": "a"}] * 49_000}),
        "2,048 messages, counted": ("/v1/messages/count_tokens", {"messages": turns}),
        "262,144 characters, tokenized": ("/tokenize", {"content": digits, "with_pieces": True}),
        "a schema of 1,000 properties, n=16": _asking(n=16, json_schema=wide),
        "a regex of 10,000 characters, n=16": _asking(n=16, regex="[a-z]{1,9}" * 1000),
        "a GBNF grammar of 700 rules, n=16": _asking(n=16, grammar=rules),
        "128 tools, one required": _asking(tools=tools, tool_choice="required"),
        "a whole reply with 20 alternatives, n=16": _asking(
            n=16, max_tokens=128, ignore_eos=True, logprobs=True, top_logprobs=20
        ),
        "7,592 tokens, scored with 20 alternatives, n=16": (
            COMPLETIONS,
            {"prompt": filling, "n": 16, "max_tokens": 0, "echo": True, "logprobs": 20},
        ),
    }


def measure(options: Options) -> Result:
    """The largest bodies, which load the server's own threads."""
    return _beside(options, SMALL, {name: [post] for name, post in _requests().items()})


def measure_sharing(options: Options) -> Result:
    """The most work for the decode loop."""

    def prompt(first: int, length: int, max_tokens: int) -> Post:
        tokens = [first + index % 5000 for index in range(length)]
        return COMPLETIONS, {"prompt": tokens, "max_tokens": max_tokens, "ignore_eos": True}

    sampled = {"temperature": 1, "seed": 0, "ignore_eos": True}
    heavy = _requests()
    kinds = {
        "a prompt of 8,191 tokens": [prompt(100, CONTEXT - 1, 1)],
        "a prompt of 5,000 tokens that waits for another's room": [
            prompt(first, 5000, 8) for first in (101, 102)
        ],
        "2,000 tokens, scored": [(COMPLETIONS, prompt(103, 2000, 0)[1] | {"echo": True, "logprobs": 20})],
        "two requests with n=16": [_asking(n=16, max_tokens=48, **sampled)] * 2,
        "an ambiguous grammar, n=16": [
            _asking(n=16, max_tokens=200, grammar="start: e\ne: e e | /[a-z ]/", **sampled)
        ],
        **{
            name: [post]
            for name, post in heavy.items()
            if "schema" in name or "GBNF" in name or "tools" in name
        },
        "200 salts, from 16 clients": [_asking(max_tokens=1, cache_salt=str(salt)) for salt in range(200)],
    }
    return _beside(options, MEDIUM, kinds)


def measure_images(options: Options) -> Result:
    """SmolVLM cuts each image into 17 tiles of 64 tokens, so seven fill its context."""
    from PIL import Image

    def seeing(images: int) -> Post:
        parts: list[dict[str, Any]] = [{"type": "text", "text": "What is this?"}]
        for seed in range(images):
            noise = random.Random(f"{images} {seed}").randbytes(3 * 64 * 64)
            Image.frombytes("RGB", (64, 64), noise).save(file := io.BytesIO(), "PNG")
            url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
        return _asking(messages=[{"role": "user", "content": parts}])

    # The tower takes minutes over them on two cores, so the client leaves early.
    kinds = {"7 images, for which PyTorch is imported": [seeing(7)], "7 images": [seeing(7)]}
    return _beside(options, SEEING, kinds, patience=12)


def _beside(
    options: Options, model: str, kinds: Mapping[str, Sequence[Post]], patience: float = 600
) -> Result:
    results, done = {}, threading.Event()
    arrivals, checks, greetings = list[float](), list[tuple[float, float]](), list[tuple[float, float]]()
    bodies = {
        name: [(path, json.dumps(body, separators=",:").encode()) for path, body in posts]
        for name, posts in kinds.items()
    }
    with serving(options, model) as server, ThreadPoolExecutor(CLIENTS) as clients:

        def stream() -> None:
            body = json.dumps(
                {"prompt": "Once", "max_tokens": 500, "ignore_eos": True, "stream": True}
            ).encode()
            while not done.is_set():
                with urllib.request.urlopen(server.url + COMPLETIONS, body) as response:
                    for line in response:
                        if done.is_set():
                            return
                        if line.startswith(b"data: "):
                            arrivals.append(time.perf_counter())

        def poll() -> None:
            while not done.wait(0.05):
                start = time.perf_counter()
                urllib.request.urlopen(f"{server.url}/health").close()
                checks.append((start, time.perf_counter()))

        def greet() -> None:
            """Each has its own salt, so none of its prompt is cached."""
            for number in count():
                if done.wait(0.5):
                    return
                hello = [{"role": "user", "content": "Hello"}]
                path, body = _asking(messages=hello, max_tokens=1, cache_salt=f"hello {number}")
                start = time.perf_counter()
                status, _ = _post(server.url + path, json.dumps(body).encode())
                greetings.append((start, time.perf_counter() if status == 200 else float("inf")))

        threads = [threading.Thread(target=work, daemon=True) for work in (stream, poll, greet)]
        for thread in threads:
            thread.start()
        while not (arrivals and checks and greetings):
            time.sleep(0.1)
        for name, posts in bodies.items():
            start = time.perf_counter()
            answers = list(clients.map(lambda post: _post(server.url + post[0], post[1], patience), posts))
            end = time.perf_counter()
            while min(arrivals[-1], checks[-1][0], greetings[-1][0]) < end:
                time.sleep(0.02)
            waits = {"health": checks, "first_token": greetings, "pause": list(pairwise(arrivals))}
            results[name] = {
                "statuses": sorted({status for status, _ in answers}),
                "response_bytes": sum(size for _, size in answers),
                "seconds": round(end - start, 2),
                **{
                    f"{kind}_seconds": round(max(last - first for first, last in spans if last > start), 3)
                    for kind, spans in waits.items()
                },
                "resident_megabytes": psutil.Process(server.process.pid).memory_info().rss // 10**6,
            }
            print(name, results[name], flush=True)
        done.set()
        for thread in threads:
            thread.join()
    return results


def _post(url: str, body: bytes, patience: float = 600) -> tuple[int, int]:
    """The status, or 0 if the client left, and the response's size."""
    try:
        response = urllib.request.urlopen(url, body, patience)
    except TimeoutError:
        return 0, 0
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, sum(map(len, iter(lambda: response.read(1 << 20), b"")))
