"""Responses, Messages, Ollama's API and the smaller routes, through their own clients."""

import json

import anthropic
import httpx2
import ollama
import openai
import pydantic
import pytest
from support import PLAIN, user
from support.scripted import scripted
from support.serving import KEY, in_a_thread

from foredraft import Engine, Sampling

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = '<tool_call>\n{{"name": "weather", "arguments": {{"city": "{}"}}}}\n</tool_call>'
CALLING = f"<think>Hm.</think>Let me see.\n{CALL.format('Oslo')}\n{CALL.format('Rome')}"
# What every API must make of that reply and its results.
HISTORY = (
    f"<s>system:Be brief.</s><s>user:hi</s><s>assistant:Let me see."
    f"{CALL.format('Oslo')}{CALL.format('Rome')}</s>"
    "<s>tool:cold</s><s>tool:warm</s><s>assistant:"
)
RESULTS = {"Oslo": "cold", "Rome": "warm"}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Place(pydantic.BaseModel):
    city: str


def with_clients(server):
    options = {"base_url": server.url, "api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    # Its own HTTP client sets socket options that Wine lacks.
    server.anthropic = anthropic.Anthropic(**options, http_client=httpx2.Client())
    server.ollama = ollama.Client(server.url, headers={"Authorization": f"Bearer {KEY}"})
    return server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted"), strict=True) as running:
        yield with_clients(running)


@pytest.fixture(scope="module")
def sampled(tiny):
    """A model that is not scripted."""
    with in_a_thread(engine := Engine.load(tiny, tiny, threads=1), name="m", strict=True) as running:
        running.engine = engine
        yield with_clients(running)


def respond(server, stream, **options):
    if not stream:
        return server.client.responses.create(model="m", **options)
    with server.client.responses.stream(model="m", **options) as source:
        events = list(source)
    response, done = events[-1].response, [e.item for e in events if e.type == "response.output_item.done"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [(item.id, item.status) for item in done] == [(item.id, item.status) for item in response.output]
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    return response


def message(server, stream, **options):
    options = {"model": "m", "max_tokens": 300} | options
    if not stream:
        return server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as source:
        return source.get_final_message()


def ollama_chat(server, stream, messages, **options):
    if not stream:
        return server.ollama.chat("m:latest", messages, **options)
    *parts, last = server.ollama.chat("m", messages, stream=True, **options)
    assert last.done and not any(part.done for part in parts)
    for field in ("content", "thinking"):
        last.message[field] = "".join(part.message.get(field) or "" for part in parts)
    last.message.tool_calls = [call for part in parts for call in part.message.tool_calls or ()]
    return last


@both_ways
def test_one_seeded_conversation_is_the_same_through_every_api(sampled, stream):
    turns = [*user("a"), {"role": "assistant", "content": "b"}, *user("c")]
    whole, options = (
        [{"role": "system", "content": "Be brief."}, *turns],
        {"seed": 7, "temperature": 0.9, "ignore_eos": True},
    )
    expected = sampled.engine.generate(whole, Sampling(max_tokens=24, **options), PLAIN)
    responded = respond(
        sampled, stream, instructions="Be brief.", input=turns, max_output_tokens=24, extra_body=options
    )
    said = message(sampled, stream, system="Be brief.", messages=turns, max_tokens=24, extra_body=options)
    chatted = ollama_chat(
        sampled, stream, whole, options=options | {"num_predict": 24, "top_k": 0, "top_p": 1}
    )
    completed = sampled.chat(whole, max_tokens=24, extra_body=options).choices[0].message
    assert {responded.output_text, said.content[0].text, chatted.message.content, completed.content} == {
        expected.text
    }
    assert (responded.status, said.stop_reason, chatted.done_reason) == ("incomplete", "max_tokens", "length")
    counted = sampled.anthropic.messages.count_tokens(
        model="m", system="Be brief.", messages=turns
    ).input_tokens
    prompts = responded.usage.input_tokens, said.usage.input_tokens + said.usage.cache_read_input_tokens
    assert {*prompts, chatted.prompt_eval_count, counted} == {expected.stats.prompt_tokens}
    assert responded.usage.output_tokens == said.usage.output_tokens == chatted.eval_count == 24


@both_ways
def test_a_tool_round_trip_in_responses(server, stream):
    options = {
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "weather", "parameters": CITY}],
    }
    server.says(CALLING, "Done.")
    first = respond(server, stream, input="hi", **options)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Hm.", "Let me see.", "completed")
    assert first.usage.output_tokens_details.reasoning_tokens == 5
    results = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": RESULTS[json.loads(call.arguments)["city"]],
        }
        for call in calls
    ]
    for earlier in (
        {"input": [*user("hi"), *first.output, *results]},
        {
            "input": [
                *user("hi"),
                *({"type": "item_reference", "id": item.id} for item in first.output),
                *results,
            ]
        },
        {"input": results, "previous_response_id": first.id},
    ):
        assert respond(server, stream, **earlier, **options).output_text == "Done."
        assert server.prompt.endswith(HISTORY)


def test_responses_are_stored_within_bounds_and_not_by_replicas(server, monkeypatch):
    def refusal(server, name):
        with pytest.raises(openai.BadRequestError) as caught:
            server.client.responses.create(model="m", input="hi", previous_response_id=name)
        return caught.value.code

    monkeypatch.setattr("foredraft.server.replies.response_store.MAX_STORED_RESPONSES", 2)
    server.says("A")
    old, deleted, kept, unstored = (
        respond(server, False, input="hi", store=on) for on in (True, True, True, False)
    )
    server.client.responses.delete(deleted.id)
    assert server.client.responses.retrieve(kept.id) == kept
    assert {refusal(server, own.id) for own in (old, deleted, unstored)} == {"previous_response_not_found"}
    with in_a_thread(server.engine, name="m", replicated=True) as replica:
        response = respond(replica, False, input="hi")
        assert not response.store and refusal(replica, response.id) == "unsupported_parameter"


def test_structured_output_and_logprobs_in_each_api(server):
    text = '{"city": "Oslo"}'
    server.says(f"<think>Hm.</think>{text} and so on")
    parsed = server.client.responses.parse(model="m", input="hi", text_format=Place, top_logprobs=2)
    said = server.anthropic.messages.parse(model="m", max_tokens=99, messages=user("hi"), output_format=Place)
    assert parsed.output_parsed == said.parsed_output == Place(city="Oslo")
    entries = parsed.output[1].content[0].logprobs
    assert "".join(entry.token for entry in entries) == text and len(entries[0].top_logprobs) == 2
    chatted = server.ollama.chat("m", user("hi"), format=CITY, logprobs=True)
    assert chatted.message.content == text and chatted.logprobs[-1].token == "}"
    server.says(text)
    for fields in (
        {"response_format": {"type": "json_object", "schema": {"const": {"city": "O"}}}},
        {"json_schema": {"const": {"city": "O"}}},
        {"structured_outputs": {"choice": ['{"city": "O"}', "a.b"]}},
    ):
        assert server.chat(user("hi"), extra_body=fields).choices[0].message.content == '{"city": "O'


@both_ways
def test_a_tool_round_trip_in_messages(server, stream):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    options = {"system": system, "tools": [{"name": "weather", "input_schema": CITY}]}
    server.says(CALLING, "Done.")
    first = message(server, stream, messages=user("hi"), **options)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Let me see.", "tool_use")
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": RESULTS[call.input["city"]]}
        for call in calls
    ]
    messages = [*user("hi"), {"role": "assistant", "content": first.content}, *user(results)]
    second = message(server, stream, messages=messages, **options)
    assert (second.content[0].text, second.stop_reason) == ("Done.", "end_turn") and server.prompt.endswith(
        HISTORY
    )


@both_ways
def test_anthropics_tool_runner_loses_no_history_to_its_threads(server, stream):
    @anthropic.beta_tool
    def weather(city: str):
        """The weather."""
        return RESULTS[city]

    server.says(CALL.format("Oslo"), CALL.format("Rome"), CALL.format("Oslo"), "Done.")
    options = {"model": "m", "max_tokens": 99, "messages": user("hi"), "tools": [weather], "stream": stream}
    assert server.anthropic.beta.messages.tool_runner(**options).until_done().content[0].text == "Done."
    assert "user:hi" in server.prompt and server.prompt.count("<s>tool:") == 3


@both_ways
def test_a_final_assistant_turn_is_continued_and_a_stop_is_named(server, stream):
    server.says(" cold, and dark")
    messages = [*user("hi"), {"role": "assistant", "content": "It is"}]
    said = message(server, stream, messages=messages, stop_sequences=["dark", ","])
    assert (said.content[0].text, said.stop_reason, said.stop_sequence) == (" cold", "stop_sequence", ",")
    prompts = [server.prompt]
    server.chat(messages, extra_body={"continue_final_message": True, "add_generation_prompt": False})
    prompts.append(server.prompt)
    ollama_chat(server, stream, messages)
    assert {*prompts, server.prompt} == {"<s>user:hi</s><s>assistant:It is"}


@both_ways
def test_a_tool_round_trip_in_ollama(server, stream):
    def weather(city: str):
        """The weather."""

    server.says(CALLING, "Done.")
    messages = [{"role": "system", "content": "Be brief."}, *user("hi")]
    first = ollama_chat(server, stream, messages, tools=[weather]).message
    assert (first.thinking, first.content) == ("Hm.", "Let me see.")
    results = [
        {"role": "tool", "tool_name": "weather", "content": RESULTS[call.function.arguments["city"]]}
        for call in first.tool_calls
    ]
    second = ollama_chat(server, stream, [*messages, first, *results], tools=[weather])
    assert (second.message.content, second.done_reason) == ("Done.", "stop") and server.prompt.endswith(
        HISTORY
    )


def test_ollamas_other_routes(server):
    client = server.ollama
    server.says("Hm.</think>Yes", "No")
    first = client.generate("m", "hi", system="Be brief.", think=True)
    assert (first.thinking, first.response) == ("Hm.", "Yes")
    assert (
        "".join(part.response for part in client.generate("m", "so?", context=first.context, stream=True))
        == "No"
    )
    assert server.prompt.endswith("Yes</s><s>user:so?</s><s>assistant:")
    assert client.generate("m", "as it is", raw=True).response == "No" and server.prompt == "as it is"
    assert client.generate("m").done_reason == client.chat("m").done_reason == "load"
    assert client.list().models[0].model == client.ps().models[0].name == "m"
    shown = client.show("m")
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert shown.modelinfo["llama.context_length"] == 4096 and "version" in server.send("/api/version")[1]


def test_a_suffix_needs_the_tokens_for_it(server, sampled):
    server.says("b<|fim_pad|>c")
    assert server.client.completions.create(model="m", prompt="{a}", suffix="c").choices[0].text == "b"
    assert server.prompt == "<|fim_prefix|>{a}<|fim_suffix|>c<|fim_middle|>"
    assert server.ollama.generate("m", "a", "c").response == "b"
    with pytest.raises(openai.BadRequestError, match="no fill-in-the-middle"):
        sampled.client.completions.create(model="m", prompt="a", suffix="c")


@both_ways
def test_each_client_gets_its_own_errors(sampled, stream):
    long = user("a" * 600)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        message(sampled, stream, messages=long)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError):
        sampled.anthropic.with_options(api_key="wrong").messages.count_tokens(model="m", messages=long)
    with pytest.raises(ollama.ResponseError, match=r"^prompt is too long"):
        ollama_chat(sampled, stream, long)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512"):
        respond(sampled, stream, input=long)
    assert sampled.anthropic.models.list().data[0].id == "m"


def test_a_failure_in_the_middle_of_a_stream_reaches_each_client(sampled, monkeypatch):
    monkeypatch.setattr(sampled.engine.target, "extend", lambda batch: 1 / 0)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        message(sampled, True, messages=user("hi"))
    with pytest.raises(ollama.ResponseError, match="the server failed"):
        ollama_chat(sampled, True, user("hi"))
    with pytest.raises(openai.APIError, match="the server failed"):
        respond(sampled, True, input="hi")


@both_ways
def test_a_prompt_is_scored_as_lm_eval_asks(sampled, stream):
    def complete(**fields):
        text = sampled.send("/v1/completions", {"echo": True, "logprobs": 1, "stream": stream, **fields})[1]
        bodies = [line[6:] for line in text.split("\n\n")[:-2]] if stream else [text]
        return sorted(
            (own for body in bodies for own in json.loads(body)["choices"]), key=lambda own: own["index"]
        )

    prompts = ["<s>a é", "b" * 512]
    for prompt, choice in zip(prompts, complete(prompt=prompts, max_tokens=0), strict=True):
        expected, logprobs = sampled.engine.score(prompt, 1), choice["logprobs"]
        assert (choice["text"], choice["finish_reason"]) == (prompt, "length")
        assert logprobs["token_logprobs"] == [None, *(own.logprob for own in expected)]
        assert [max(top.values()) for top in logprobs["top_logprobs"][1:]] == [
            max(o.top.values()) for o in expected
        ]
    (choice,) = complete(prompt=prompts[0], max_tokens=1, logit_bias=[[2, 100]])
    assert choice["logprobs"]["tokens"] == ["<s>", "a", " ", "\\xc3", "\\xa9", "</s>"]
    assert choice["logprobs"]["text_offset"] == [0, 3, 4, 5, 5, 6]


def test_other_servers_fields_mean_what_they_mean_there(sampled):
    def complete(**fields):
        return json.loads(
            sampled.send("/v1/completions", {"prompt": "a" * 480, "ignore_eos": True, **fields})[1]
        )

    for limit in ({"max_tokens": -1}, {"n_predict": -1}):
        assert complete(**limit, cache_prompt=True)["usage"]["completion_tokens"] == 32
    plain, ours, theirs, off = (
        complete(**fields)["choices"][0]["text"]
        for fields in (
            {},
            {"repetition_penalty": 9},
            {"repeat_penalty": 9},
            {"repeat_penalty": 9, "repeat_last_n": 0},
        )
    )
    assert plain == off != ours == theirs
    assert complete(seed=-1)["choices"][0]["seed"] != complete(seed=-1)["choices"][0]["seed"]


def test_tokenize_and_detokenize(sampled):
    def post(path, **fields):
        return json.loads(sampled.send(path, fields)[1])

    ids = sampled.engine.encode("<s>é")
    assert post("/tokenize", prompt="<s>é") == {"count": 3, "max_model_len": 512, "tokens": ids}
    assert [own["piece"] for own in post("/tokenize", content="aé", with_pieces=True)["tokens"]] == [
        "a",
        [195],
        [169],
    ]
    assert post("/tokenize", messages=user("hi"))["tokens"] == sampled.engine.encode(user("hi"))
    assert post("/detokenize", tokens=ids) == {"prompt": "<s>é", "content": "<s>é"}
    assert json.loads(sampled.send("/tokenizer_info")[1])["eos_token"] == "</s>"
    assert "0 to 258" in post("/detokenize", tokens=[259])["error"]["message"]
