"""Many requests, some malformed and some dropped, and requests that a fuzzer makes from the schema."""

import http.client
import json
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import SMALL, user
from support.serving import KEY, as_a_command, wait_for
from support.tools import PLACE, TOOLS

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
    {"stream": 1},
    {"cache_salt": []},
    {"speculation": {"depth": -1}},
    {"speculation": {"policy": "best"}},
]
NAME = TOOLS[1]["function"]["name"]


def any_request(chance, question, tokens):
    """A route, a body for it, and what its stream ends with."""
    messages, options = user(question), {"seed": chance.randrange(99), "temperature": 1}
    options |= {"ignore_eos": True} if tokens < 0 else {}
    ollama, shaped = {"options": options | {"num_predict": tokens}}, {"type": "json_schema", "schema": PLACE}
    routes = [
        ("/v1/chat/completions", {"messages": messages, "max_tokens": tokens, **options}, OPTIONS, "[DONE]"),
        (
            "/v1/completions",
            {"prompt": question, "max_tokens": tokens, **options},
            [
                {"n": 2},
                {"regex": "[a-z ]+"},
                {"echo": True, "logprobs": 2},
                {"echo": True, "logprobs": 0, "n": 2},
            ],
            "[DONE]",
        ),
        (
            "/v1/responses",
            {"input": question, "max_output_tokens": tokens, **options},
            [
                {"top_logprobs": 1},
                {"text": {"format": shaped}},
                {"tools": [{"type": "function", "name": NAME}]},
            ],
            '"total_tokens"',
        ),
        (
            "/v1/messages",
            {"messages": messages, "max_tokens": tokens, **options},
            [{"stop_sequences": ["e"]}, {"tools": [{"name": NAME}], "tool_choice": {"type": "any"}}],
            "message_stop",
        ),
        (
            "/api/chat",
            {"messages": messages, **ollama},
            [{"format": PLACE}, {"tools": TOOLS[1:]}],
            '"done": true',
        ),
        ("/api/generate", {"prompt": question, **ollama}, [{"raw": True}, {"context": [9]}], '"done": true'),
    ]
    path, body, extras, ending = chance.choice(routes)
    return path, body | chance.choice([{}, *extras]), ending


def one_request(server, seed):
    chance = random.Random(seed)
    path, body, ending = any_request(
        chance, f"What is {seed}?", -1 if seed % 10 == 1 else chance.randint(1, 8)
    )
    body["stream"] = chance.random() < 0.5
    if seed % 10 == 0:
        text = json.dumps(body | chance.choice(MISTAKES))
        return server.send(path, text[: chance.choice([None, 30])].encode())[0]
    if seed % 10 == 1:
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
        connection.request("POST", path, json.dumps(body | {"stream": True}), {"x-api-key": KEY})
        with connection.getresponse() as response:
            assert response.status == 200 and response.readline()
        connection.close()
        return "dropped"
    if seed % 50 == 2:
        assert server.send("/v1/messages/count_tokens", {"messages": user("a")})[0] == 200
        return server.send("/detokenize", json.loads(server.send("/tokenize", {"prompt": "a"})[1]))[0]
    status, text = server.send(path, body)
    assert not re.search('"error": [^n]', text) and (
        not body["stream"] or ending in text.strip().splitlines()[-1]
    )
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
            "100",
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
        wait_for(server.is_idle)
