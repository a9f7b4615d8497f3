"""The commands follow the Modelfile of a model in Ollama's store."""

import json

import pytest
from support import PLAIN, make_checkpoint, user
from support.commands import run, run_here
from support.ggufs import write_gguf
from support.ollama_store import put_in_ollama

from foredraft import Engine, Sampling

SYSTEM = {"role": "system", "content": "You are a clerk.\r\n"}
EXAMPLES = [*user("Stamps?"), {"role": "assistant", "content": "Window two."}]
PARAMETERS = {"seed": 7, "num_predict": 24, "repeat_penalty": 1.5, "repeat_last_n": 4, "stop": ["e"]}
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 7, "max_tokens": 24, "stop": "e"}
SAMPLING |= {"repetition_penalty": 1.5, "repeat_last_n": 4}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return write_gguf(folder / "m.gguf", make_checkpoint(folder), folder)


@pytest.fixture
def create(gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    layers = {"system": SYSTEM["content"], "messages": EXAMPLES, "params": PARAMETERS}
    return lambda **own: put_in_ollama(tmp_path, "clerk", model=gguf.read_bytes(), **layers | own)


def test_generate_and_chat_follow_it_unless_a_flag_says_otherwise(create, gguf, tmp_path):
    def expected(system=SYSTEM, **own):
        return engine.generate([system, *EXAMPLES, *user("Hi")], Sampling(**SAMPLING | own), PLAIN)

    def generated(*flags):
        return json.loads(run_here("generate", "--model", "clerk", "--json", *flags).stdout)["token_ids"]

    create()
    engine = Engine.load(gguf, threads=1)
    assert generated("Hi") == expected().token_ids
    other = expected({"role": "system", "content": "Hm."}, seed=8, max_tokens=5)
    assert generated("Hi", "--system", "Hm.", "--seed", 8, "--max-tokens", 5) == other.token_ids
    (tmp_path / "prompts.txt").write_text("Hi\n")
    assert generated("--input", tmp_path / "prompts.txt") == expected().token_ids
    run("chat", "--model", "clerk", stdin=f"Once\n/clear\nHi\n/save {tmp_path / 'chat.json'}\n")
    saved = json.loads((tmp_path / "chat.json").read_text(encoding="utf-8"))["messages"]
    assert saved == [SYSTEM, *EXAMPLES, *user("Hi"), {"role": "assistant", "content": expected().text}]


def test_a_chat_drops_old_turns_at_num_ctx(create):
    create(params=PARAMETERS | {"num_ctx": 200})
    assert "200 tokens" in run("chat", "--model", "clerk", stdin=f"{'a' * 60}\n" * 3).stderr


@pytest.mark.parametrize(
    ("layers", "status", "said"),
    [
        ({"params": {"mirostat": 1, "num_gpu": 0, "num_predict": 1}}, 0, "sets mirostat, with no effect"),
        ({"params": {"top_k": "many"}}, 2, "Modelfile of clerk:latest cannot be used: top_k"),
        ({"messages": '[{"role": '}, 2, "messages of clerk:latest are damaged"),
    ],
)
def test_what_cannot_be_followed_is_named(create, layers, status, said):
    create(**layers)
    assert said in run_here("generate", "Hi", "--model", "clerk", status=status).stderr
