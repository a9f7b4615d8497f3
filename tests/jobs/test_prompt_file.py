import json

import pytest
from support import user

from foredraft import InputError
from foredraft.jobs.prompt_file import BadRecord, read_entries, read_prompts

TEXTS = ["Café?", "Two\u2028parts"]
RECORDS = [{"prompt": text} for text in TEXTS]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


FORMS = {
    "lines": "\n".join(TEXTS),
    "prompts": lines(RECORDS),
    "blank lines": "\n" + lines(RECORDS).replace("\n", "\n \n"),
    "array": json.dumps(RECORDS, indent=2),
    "array of strings": json.dumps(TEXTS),
    "spec-bench": lines({"category": "qa", "turns": [text, "later"]} for text in TEXTS),
    "sharegpt": lines({"id": 1, "conversations": [{"from": "Human", "value": text}]} for text in TEXTS),
    "messages": lines({"Messages": [{"ROLE": "User", "Content": text}]} for text in TEXTS),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_form_gives_the_same_prompts(tmp_path, form, encoding, newline):
    (tmp_path / "file").write_bytes(FORMS[form].replace("\n", newline).encode(encoding))
    assert [record.messages for record in read_prompts(tmp_path / "file")] == [user(text) for text in TEXTS]


def test_text_that_only_begins_like_json(tmp_path):
    (tmp_path / "file.txt").write_text("[Urgent] What is 2+2?\n{name} is a placeholder")
    assert len(read_prompts(tmp_path / "file.txt")) == 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": }', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}', "line 2: expected"),
        (b'{"prompt": "a", "turns": ["b"]}', "exactly one"),
        (b'{"prompt": "a", "Prompt": "b"}', "twice"),
        (b'{"prompt": " "}', "must hold text"),
        (b'[{"prompt": "a"}, 3]', "item 2"),
        (b"one\ncaf\xe9", "line 2: not UTF-8"),
        pytest.param(b'{"a":' * 100_000, "nested", id="deep"),
    ],
)
def test_a_bad_file_is_named_by_line(tmp_path, data, cause):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / "file")


def test_a_repeated_prompt_and_a_system_key_are_understood(tmp_path):
    turns = [*user("Hi"), {"role": "assistant", "content": "Hello"}]
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    records = [{"prompt": "Hi", "messages": turns}, {"system": "Be brief.", "conversations": shared}]
    (tmp_path / "file").write_text(json.dumps(records))
    found = [record.messages for record in read_prompts(tmp_path / "file")]
    assert found == [turns, [{"role": "system", "content": "Be brief."}, *turns]]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "bad", ['{"prompt": "a",', "oops", '{\n  "prompt": ?\n}', '{"prompt": "a"} x', "[" * 9999], ids=len
)
def test_reading_goes_on_after_a_bad_record(tmp_path, bad, indent):
    good = json.dumps({"id": "good", "prompt": "a"}, indent=indent)
    (tmp_path / "file.jsonl").write_text(f"{good}\n{bad}\n{good}\n{bad}")
    entries = read_entries(tmp_path / "file.jsonl")
    assert [entry.id for entry in entries].count("good") == 2
    assert sum(isinstance(entry, BadRecord) for entry in entries) == 2


def test_a_broken_array_is_refused_whole(tmp_path):
    (tmp_path / "file").write_text('[\n{"prompt": "a"},\n{"prompt" "b"},\n{"prompt": "c"}\n]')
    with pytest.raises(InputError, match="line 3"):
        read_entries(tmp_path / "file")


def test_bad_records_take_linear_work(tmp_path, monkeypatch):
    """The quadratic part was json's errors, each of which counted the lines above it."""
    counted, make = [], json.JSONDecodeError.__init__

    def watched(error, *arguments):
        make(error, *arguments)
        counted.append(error.lineno)

    monkeypatch.setattr(json.JSONDecodeError, "__init__", watched)
    (tmp_path / "file.jsonl").write_text("{'prompt': 'What is the capital of France?'}\n" * 20_000)
    entries = read_entries(tmp_path / "file.jsonl")
    assert len(entries) == 20_000 and "line 20000: not valid JSON" in entries[-1].problem
    assert 0 < sum(counted) <= 20_000


@pytest.mark.parametrize("name", ["file.txt", "stdin"])
@pytest.mark.parametrize("rest", ["", "\nName a river."])
@pytest.mark.parametrize(
    "first",
    [
        '["a", "b"] sort this list',
        '["a"] + ["b"] = ?',
        '{"prompt": "a"} is this valid?',
        "{'a': 1} what's this in JSON",
        '[{"a": 1}] merge with [{"a": 2}]',
        "{name: x} explain",
    ],
)
def test_a_first_line_that_only_looks_like_json_is_a_prompt(tmp_path, name, first, rest):
    (tmp_path / name).write_text(text := first + rest)
    assert [record.messages for record in read_prompts(tmp_path / name)] == list(map(user, text.split("\n")))


@pytest.mark.parametrize("first", ['{"prompt": "torn', '{"prompt": "a"} x', "{'prompt': 'a'}"])
def test_a_broken_first_record_is_not_taken_for_a_prompt(tmp_path, first):
    (tmp_path / "stdin").write_text(f'{first}\n{{"prompt": "b"}}\n')
    *others, last = read_entries(tmp_path / "stdin")
    assert isinstance(others[-1], BadRecord) and last.messages == user("b")


def test_openais_batch_format(tmp_path):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    chat = {"messages": [{"role": "developer", "content": "S"}, *user("a")], "response_format": schema}
    bodies = [
        ("chat/completions", chat | {"max_completion_tokens": 5, "logprobs": True, "top_logprobs": 2}),
        ("completions", {"prompt": "b", "max_tokens": 6, "stop": None}),
        ("responses", {"input": "c", "instructions": "S", "max_output_tokens": 7}),
        ("embeddings", {"input": "d"}),
        ("chat/completions", chat | {"n": 2}),
        ("chat/completions", chat | {"response_format": "json"}),
    ]
    batch = [
        {"custom_id": f"r{at}", "method": "POST", "url": f"/v1/{url}", "body": {"model": "gpt", **body}}
        for at, (url, body) in enumerate(bodies)
    ]
    (tmp_path / "batch").write_text(lines(batch))
    entries, system = read_entries(tmp_path / "batch"), {"role": "system", "content": "S"}
    assert [entry.id for entry in entries] == [f"r{at}" for at in range(6)]
    assert [(entry.messages, entry.options, entry.raw) for entry in entries[:3]] == [
        ([system, *user("a")], {"max_tokens": 5, "logprobs": 2, "json_schema": {"type": "integer"}}, False),
        (user("b"), {"max_tokens": 6}, True),
        ([system, *user("c")], {"max_tokens": 7}, False),
    ]
    causes = ("line 4: only chat", 'line 5: "n"', "line 6: its messages, response_format")
    assert all(cause in entry.problem for cause, entry in zip(causes, entries[3:], strict=True))
