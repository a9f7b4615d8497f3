"""Ollama's models and routes: the Modelfile, Ollama's defaults and long chats."""

import json
import logging
from itertools import pairwise

import ollama
import pytest
from support import PLAIN, user
from support.ollama_store import own_stores, put_in_ollama, tiny_gguf
from support.serving import KEY, in_a_thread

from foredraft import Engine, Sampling

SYSTEM = {"role": "system", "content": "You are a clerk."}
EXAMPLES = [*user("Stamps?"), {"role": "assistant", "content": "Window two."}]
PARAMETERS = {"seed": 7, "num_predict": 24, "repeat_penalty": 1.5, "presence_penalty": 1, "stop": ["e", "t"]}
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_last_n": 64}  # of Ollama's api/types.go
CLERK = DEFAULTS | {"seed": 7, "max_tokens": 24, "repetition_penalty": 1.5, "presence_penalty": 1}
CLERK |= {"stop": ["e", "t"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("ollama")
    gguf = tiny_gguf(folder, max_position_embeddings=2048)
    with own_stores(folder) as store:
        persona = {"system": SYSTEM["content"], "messages": EXAMPLES, "license": "Free."}
        put_in_ollama(store, "clerk", model=gguf.read_bytes(), params=PARAMETERS, **persona)
        put_in_ollama(store, "short", model=gguf.read_bytes(), params={"num_ctx": 256})
        put_in_ollama(store, "plain", model=gguf.read_bytes())
        with in_a_thread(None, on_demand=True, strict=True, loading={"threads": 1}) as running:
            running.ollama = ollama.Client(running.url, headers={"x-api-key": KEY})
            running.engine, running.create = Engine.load(gguf, threads=1), (store, gguf.read_bytes())
            yield running


def post(server, path, **body):
    status, text = server.send(path, {"stream": False, **body})
    return status, json.loads(text)


def turns(count, first=0):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": f"{at:04} " * 8} for at in range(first, 2 * count - 1)]


def test_the_modelfile_counts_on_every_api_under_a_requests_own_values(server):
    def expected(messages, **own):
        return server.engine.generate(messages, Sampling(**CLERK | own), PLAIN)

    usual = expected([SYSTEM, *EXAMPLES, *user("Hi")])
    chatted, generated = server.ollama.chat("clerk", user("Hi")), server.ollama.generate("clerk:latest", "Hi")
    assert chatted.message.content == generated.response == usual.text
    assert chatted.prompt_eval_count == generated.prompt_eval_count == usual.stats.prompt_tokens
    completed = server.client.chat.completions.create(model="clerk", messages=user("Hi"))
    assert (completed.model, completed.choices[0].message.content) == ("clerk:latest", usual.text)
    assert server.client.responses.create(model="clerk", input="Hi").output_text == usual.text

    own, options = {"role": "system", "content": "Hm."}, {"seed": 8, "stop": [], "repeat_last_n": 3}
    other = expected([own, *EXAMPLES, *user("Hi")], **options)
    assert server.ollama.chat("clerk", [own, *user("Hi")], options=options).message.content == other.text
    assert server.ollama.generate("clerk", "Hi", system="Hm.", options=options).response == other.text
    assert server.ollama.generate("clerk", "Hi", raw=True).prompt_eval_count == 2
    later = server.ollama.generate("clerk", "So?", context=generated.context)
    assert later.prompt_eval_count == len(generated.context + server.engine.encode([SYSTEM, *user("So?")]))
    at_random = {"seed": -1, "stop": [], "ignore_eos": True}
    assert len({server.ollama.generate("clerk", "Hi", options=at_random).response for _ in range(3)}) > 1


def test_ollamas_routes_have_ollamas_defaults_for_any_model(tiny):
    engine, options = Engine.load(tiny, threads=1), {"seed": 1, "repeat_penalty": 3, "num_predict": 90}
    sampling = {"seed": 1, "repetition_penalty": 3, "max_tokens": 90, "ignore_eos": True}
    with in_a_thread(engine) as server:
        _, reply = post(server, "/api/generate", prompt="a", raw=True, options=options | {"ignore_eos": True})
        assert reply["response"] == engine.generate("a", Sampling(**DEFAULTS, **sampling), PLAIN).text
        whole_context = Sampling(**DEFAULTS | {"repeat_last_n": -1}, **sampling)
        assert reply["response"] != engine.generate("a", whole_context, PLAIN).text
        assert post(server, "/api/generate", prompt="a", options=options | {"mirostat": 1})[0] == 200
        assert server.headers["x-foredraft-ignored"] == "options.mirostat"


def test_list_show_and_ps_tell_of_each_model(server):
    store, data = server.create
    put_in_ollama(store, "new", model=data, system="One.")
    (card,) = (own for own in server.ollama.list().models if own.model == "new:latest")
    assert card.size == len(data) + 4 and server.ollama.show("new").details.format == "gguf"
    assert "new:latest" not in [own.model for own in server.ollama.ps().models]
    first = server.ollama.generate("new", "Hi", options={"num_predict": 1}).prompt_eval_count
    put_in_ollama(store, "new", model=data, system="Another.")  # as `ollama create` under the same name
    assert card.digest not in [own.digest for own in server.ollama.list().models]
    assert server.ollama.generate("new", "Hi", options={"num_predict": 1}).prompt_eval_count == first + 4
    assert [own.model for own in server.ollama.ps().models].count("new:latest") == 1

    _, shown = post(server, "/api/show", name="clerk", stream=None)
    assert (shown["system"], shown["messages"], shown["license"]) == (SYSTEM["content"], EXAMPLES, "Free.")
    assert ["stop", '"t"'] in [line.split() for line in shown["parameters"].splitlines()]
    assert shown["model_info"]["llama.context_length"] == 2048 and "completion" in shown["capabilities"]
    server.ollama.generate("short")
    assert [own.context_length for own in server.ollama.ps().models if own.model == "short:latest"] == [256]


def test_a_long_chat_drops_old_turns_in_large_steps(server, caplog):
    caplog.set_level(logging.INFO, "foredraft.requests")
    options, prompts = {"num_predict": 4, "num_ctx": 1000}, []
    for count in range(8, 30):
        messages = [SYSTEM, *turns(count)]
        reply = server.ollama.chat("plain", messages, options=options | {"temperature": 0})
        prompts.append(reply.prompt_eval_count)
    tails = ([SYSTEM, *turns(count, first)] for first in range(0, 2 * count, 2))
    (kept,) = (own for own in tails if len(server.engine.encode(own)) == reply.prompt_eval_count)
    assert reply.message.content == server.engine.generate(kept, Sampling(0, max_tokens=4), PLAIN).text
    assert min(prompts) > 400 and max(prompts) <= 1000
    assert 2 <= sum(after < before for before, after in pairwise(prompts)) <= 5
    assert "dropped_messages=" in caplog.text


def test_no_chat_is_too_long_for_ollamas_routes_but_the_other_apis_say_so(server):
    def status(path, messages, model="plain", **fields):
        fields |= {"options": {"num_predict": 1}} if path == "/api/chat" else {"max_tokens": 1}
        code, body = post(server, path, model=model, messages=messages, **fields)
        assert code == 200 or "prompt is too long" in json.dumps(body)
        return code

    assert status("/api/chat", turns(30)) == status("/api/chat", turns(1500)) == 200
    assert status("/api/chat", turns(30), truncate=False) == status("/v1/chat/completions", turns(30)) == 400
    assert status("/api/chat", user("a" * 3000)) == 400  # the last turn is never cut
    assert status("/api/chat", user("a" * 300), "short") == 200
    assert status("/api/chat", turns(5), "short", truncate=False) == 400
    assert status("/v1/messages", turns(5), "short") == 400
    options = {"num_predict": 1}
    assert server.ollama.chat("short", turns(5), options=options).prompt_eval_count <= 256
    assert server.ollama.chat("short", turns(5), options=options | {"num_ctx": 999}).prompt_eval_count > 256
    assert server.ollama.generate("plain", "Hi", context=[9] * 3000, options=options).prompt_eval_count < 2048


def test_a_count_may_be_written_as_a_float(server):
    status, reply = post(server, "/api/generate", model="plain", prompt="Hi", options={"num_predict": 3.0})
    assert status == 200 and reply["eval_count"] <= 3
    assert post(server, "/api/generate", model="plain", prompt="Hi", options={"num_predict": 3.5})[0] == 400


def test_a_reply_runs_past_num_ctx_unless_shift_is_off(server):
    asked = {"model": "plain", "prompt": "Hi", "raw": True}
    asked["options"] = {"num_ctx": 20, "ignore_eos": True}
    assert post(server, "/api/generate", **asked)[1]["eval_count"] == 200
    reply = post(server, "/api/generate", **asked, shift=False)[1]
    assert (reply["eval_count"], reply["done_reason"]) == (18, "length")
