"""Many requests, some malformed and some dropped, and requests that a fuzzer makes from the schema."""

import http.client
import json
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import KEY, as_a_command, wait_for
from support import SMALL, user
from test_openai_client import PLACE, TOOLS

OPTIONS = [
    {},
    {"n": 2},
    {"logprobs": True, "top_logprobs": 3},
    {"stop": ["e"], "frequency_penalty": 1},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}},
    {"tools": TOOLS[1:], "tool_choice": "required"},
    {"prediction": {"type": "content", "content": "The answer is a number."}},
    {"speculation": {"policy": "fixed", "width": 2}},
]
MISTAKES = [
    {"n": 0},
    {"messages": 3},
    {"logit_bias": {"99999": 1}},
    {"response_format": {"type": "json_schema"}},
]


def one_request(server, seed):
    chance = random.Random(seed)
    body = {
        "messages": user(f"What is {seed}?"),
        "seed": seed,
        "temperature": 1,
        "stream": chance.random() < 0.5,
    }
    body |= {"max_tokens": chance.randint(1, 8)} | chance.choice(OPTIONS)
    if seed % 10 == 0:
        text = json.dumps(body | chance.choice(MISTAKES))
        return server.send("/v1/chat/completions", text[: chance.choice([None, 30])].encode())[0]
    if seed % 10 == 1:
        endless = json.dumps(body | {"max_tokens": None, "ignore_eos": True, "stream": True})
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
        connection.request("POST", "/v1/chat/completions", endless, {"Authorization": f"Bearer {KEY}"})
        with connection.getresponse() as response:
            assert response.status == 200 and response.readline().startswith(b"data: ")
        connection.close()
        return "dropped"
    status, text = server.send("/v1/chat/completions", body)
    assert '"error"' not in text[-300:] and (not body["stream"] or text.endswith("data: [DONE]\n\n"))
    return status


@pytest.mark.parametrize(
    ("model", "count"), [("tiny", 200), pytest.param(SMALL, 2000, marks=pytest.mark.slow)]
)
def test_mixed_requests_leave_nothing_behind(tiny, model, count):
    models = ("--model", tiny, "--draft", tiny) if model == "tiny" else ("--model", SMALL, "--draft", SMALL)
    with as_a_command(*models, "--cache-tokens", 2048) as server, ThreadPoolExecutor(12) as pool:
        endings, megabytes = Counter(), []
        for start in range(0, count, count // 4):
            endings.update(pool.map(lambda seed: one_request(server, seed), range(start, start + count // 4)))
            wait_for(server.is_idle)
            megabytes.append(round(server.metric("process_resident_memory_bytes") / 1e6))
        print(f"{dict(endings)}; resident MB after each quarter: {megabytes}")
        assert endings == {200: 0.8 * count, 400: 0.1 * count, "dropped": 0.1 * count}
        assert megabytes[-1] - megabytes[1] < 25
        # Only a cache that has every page back can hold a prompt that fills the context.
        whole = {"prompt": [9] * (server.client.models.list().data[0].max_model_len - 1)}
        assert server.send("/v1/completions", whole)[0] == 200


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tiny, tmp_path):
    with as_a_command(
        "--model", tiny, "--draft", tiny, "--max-tokens", 8, "--served-model-name", "0"
    ) as server:
        flags = [
            "--checks",
            "not_a_server_error",
            "--max-examples",
            "300",
            "--seed",
            "1",
            "--max-redirects",
            "0",
        ]
        command = ["run", f"{server.url}/openapi.json", "--header", f"Authorization: Bearer {KEY}", *flags]
        done = subprocess.run([sys.executable, "-m", "schemathesis.cli", *command], cwd=tmp_path)
        assert done.returncode == 0
        assert server.metric("foredraft_requests_total", "answered") > 20
        assert not server.metric("foredraft_requests_total", "failed")
