"""`foredraft serve` beside the library, and under eight clients with and without drafts."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import openai

from benchmarks.common import LARGE, SMALL, Options, Result, Run, speed
from foredraft import Engine, Sampling
from foredraft.prompt_file import read_prompts

CLIENTS, GROUPS, MAX_TOKENS = 8, 2, 128

Answer = Callable[[Any], Run]


def measure(options: Options) -> Result:
    """Each way has an engine of its own, which sees each prompt once, so that none finds it cached."""
    engine = Engine.load(LARGE, SMALL, threads=options.threads)
    prompts = [record.messages for record in read_prompts(options.prompts)]
    stride = max(len(prompts) // CLIENTS, 1)
    groups = [prompts[start::stride][:CLIENTS] for start in range(min(GROUPS, stride))]
    with ExitStack() as stack:
        one, drafted, plain = (
            stack.enter_context(_server(options, *flags))
            for flags in (("--draft", SMALL), ("--draft", SMALL), ("--policy", "off"))
        )
        alone: dict[str, Answer] = {
            "library": lambda prompt: Run.of(engine.generate(prompt, Sampling(0, max_tokens=MAX_TOKENS))),
            "one client": one,
        }
        together = {"eight clients": drafted, "eight clients, no drafts": plain}
        runs: dict[str, list[Run]] = {name: [] for name in (*alone, *together)}
        seconds = dict.fromkeys(runs, 0.0)

        def run(name: str, answer: Answer, batch: Sequence[Any]) -> None:
            start = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as pool:
                runs[name] += pool.map(answer, batch)
            seconds[name] += time.perf_counter() - start

        for turn, group in enumerate(groups):
            for name in list(together)[:: -1 if turn % 2 else 1]:
                run(name, together[name], group)
            for index, prompt in enumerate(group):
                for name in list(alone)[:: -1 if index % 2 else 1]:
                    run(name, alone[name], [prompt])
            print(seconds, flush=True)
    return {
        "prompts": len(runs["library"]),
        "decoded_tokens_per_second": {name: speed(runs[name]) for name in alone},
        "tokens_per_second_with_prompts": {
            name: sum(run.decoded + 1 for run in own) / seconds[name] for name, own in runs.items()
        },
        "tokens": {name: sum(run.decoded + 1 for run in own) for name, own in runs.items()},
    }


@contextmanager
def _server(options: Options, *flags: str) -> Iterator[Answer]:
    command = ["serve", "--model", LARGE, "--port", "0", "--threads", str(options.threads), *flags]
    with subprocess.Popen(
        [sys.executable, "-m", "foredraft", *command], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(
                found[1] for line in process.stderr or () if (found := re.search(r"Serving on (\S+)", line))
            )
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
            yield lambda messages: _streamed(client, messages)
        finally:
            process.terminate()


def _streamed(client: openai.OpenAI, messages: Any) -> Run:
    """Timed where the client stands."""
    start, arrivals = time.perf_counter(), []
    options: Any = {"max_tokens": MAX_TOKENS, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(model=LARGE, messages=messages, stream=True, **options):
        arrivals.append(time.perf_counter())
        usage = chunk.usage
    return Run([], usage.completion_tokens - 1, arrivals[-1] - arrivals[0], arrivals[0] - start)
