"""`foredraft serve`, with no flag, beside ik_llama.cpp's server on the same file. One client times both.

Every request goes to each server in turn, and each server sees it once.
"""

import socket
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import openai

from benchmarks.cases import RENAME
from benchmarks.common import Options, Result, is_short
from benchmarks.server import serving
from benchmarks.workloads import WORKLOADS
from foredraft.jobs.prompt_file import read_prompts

MAX_TOKENS = 256
_HELLO = [{"role": "user", "content": "Say hello."}]
_LOOKUP = ("--spec-type", "ngram-mod:n_max=16,n_min=2,ngram_size_n=8")


def measure(options: Options) -> Result:
    if options.gguf is None or options.ik_server is None:
        raise SystemExit("this section needs --gguf and --ik-server")
    model = str(options.gguf.resolve() / "1.7B-Q4_K_M.gguf")
    draft = ("--model-draft", str(options.gguf.resolve() / "135M-Q8_0.gguf"), "--spec-type")
    settings = {
        "ik_llama.cpp, plain": (),
        "ik_llama.cpp, 3 drafts": (*draft, "draft:n_max=3,p_min=0.0"),
        "ik_llama.cpp, 5 drafts": (*draft, "draft:n_max=5,p_min=0.0"),
        "ik_llama.cpp, n-grams and 3 drafts": (*_LOOKUP, *draft, "draft:n_max=3,p_min=0.0"),
    }
    totals: defaultdict[str, defaultdict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    with ExitStack() as stack:
        urls = {
            "foredraft": stack.enter_context(serving(options, model)).url,
            "foredraft, plain": stack.enter_context(serving(options, model, "--policy", "off")).url,
        }
        urls |= {name: stack.enter_context(_ik_server(options, model, x)) for name, x in settings.items()}
        for url in urls.values():
            _answer(url, _HELLO)
        for index, (kind, messages) in enumerate(_requests(options)):
            for name in list(urls)[:: -1 if index % 2 else 1]:
                time.sleep(0.1)  # lets the last contender's threads stop spinning
                counts = _answer(urls[name], messages)
                totals[name][kind].update(counts)
                totals[name]["all"].update(counts)
    return {
        name: {
            "tokens": kinds["all"]["tokens"],
            "decoded_per_second": kinds["all"]["decoded"] / kinds["all"]["decode_seconds"],
            "whole_request_per_second": {kind: x["tokens"] / x["seconds"] for kind, x in kinds.items()},
        }
        for name, kinds in totals.items()
    }


def _requests(options: Options) -> list[tuple[str, Any]]:
    """Five chats, an edit, a summary and three records, each with its kind."""
    prompts = [record.messages for record in read_prompts(options.prompts)]
    short = list(filter(is_short, prompts))
    form, records = WORKLOADS["records"]
    return [
        *(("chat", prompt) for prompt in short[:5]),
        ("edit", [{"role": "user", "content": RENAME}]),
        ("summary", next(prompt for prompt in prompts if prompt not in short)),
        *(
            ("records", [{"role": "system", "content": form}, {"role": "user", "content": record}])
            for (record,) in records[:3]
        ),
    ]


def _answer(url: str, messages: Any, retries: int = 0) -> dict[str, float]:
    fields: Any = {"max_tokens": MAX_TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=retries) as client:
        start, arrivals = time.perf_counter(), []
        for chunk in client.chat.completions.create(model="any", messages=messages, stream=True, **fields):
            if chunk.choices and chunk.choices[0].delta.content:
                arrivals.append(time.perf_counter())
    tokens = chunk.usage.completion_tokens
    times = {"seconds": arrivals[-1] - start, "decode_seconds": arrivals[-1] - arrivals[0]}
    return times | {"tokens": tokens, "decoded": tokens - 1}


@contextmanager
def _ik_server(options: Options, model: str, flags: Sequence[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [options.ik_server.resolve(), "-m", model, "-rtr", "-c", 4096, "-t", options.threads, *flags]
    command += "--host", "127.0.0.1", "--port", port
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # It writes a log into its working folder.
    with (
        TemporaryDirectory() as folder,
        subprocess.Popen(list(map(str, command)), cwd=folder, **quiet) as process,
    ):
        try:
            # A server that is still loading would disturb the others, so this waits for a first answer.
            _answer(url := f"http://127.0.0.1:{port}", _HELLO, retries=20)
            yield url
        finally:
            process.kill()
