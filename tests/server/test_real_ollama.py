"""Against the real `ollama` program, from OLLAMA_BIN or the PATH. These tests skip without it."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import suppress

import ollama
import pytest
from support import user
from support.ollama_store import own_stores, tiny_gguf
from support.serving import in_a_thread, wait_for

PROGRAM = shutil.which("ollama", path=os.environ.get("OLLAMA_BIN"))
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs ollama")

CLERK = """
TEMPLATE "{{ range .Messages }}<s>{{ .Role }}: {{ .Content }}</s>{{ end }}<s>assistant:"
SYSTEM You are a clerk.
MESSAGE user Stamps?
MESSAGE assistant Window two.
PARAMETER temperature 0
PARAMETER num_predict 12
PARAMETER num_ctx 256
PARAMETER repeat_penalty 1.3
PARAMETER repeat_last_n 8
"""


def client_of(url):
    return ollama.Client(url, timeout=90)


def run(url, *arguments):
    environment = os.environ | {"OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    command = [PROGRAM, *map(str, arguments)]
    done = subprocess.run(command, env=environment, input=b"", capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """The URL of Ollama's own server, on a store that it made."""
    folder = tmp_path_factory.mktemp("real")
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"

    def answers():
        with suppress(ConnectionError):
            return client_of(url).list()

    with own_stores(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))  # it keeps a key there
        environment = os.environ | {"OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
        with subprocess.Popen([PROGRAM, "serve"], env=environment) as process:
            try:
                wait_for(answers)
                for name, keys, rest in (
                    ("clerk", {}, CLERK),
                    ("embedder", {"llama.pooling_type": 1}, ""),
                ):
                    (own := folder / name).mkdir()
                    (own / "Modelfile").write_text(f"FROM {tiny_gguf(own, keys)}\n{rest}", encoding="utf-8")
                    run(url, "create", name, "-f", own / "Modelfile")
                yield url
            finally:
                process.terminate()


@pytest.fixture(scope="module")
def ours(theirs):
    with in_a_thread(None, api_key=None, on_demand=True, loading={"threads": 1}) as server:
        yield server.url


def test_its_commands_work_against_us(ours, theirs):
    def rows(url, command):
        return sorted(re.split(r"\s{3,}", line.strip()) for line in run(url, command).splitlines()[1:])

    assert [row[:3] for row in rows(ours, "list")] == [row[:3] for row in rows(theirs, "list")]
    shown, expected = (run(url, "show", "clerk") for url in (ours, theirs))
    for line in expected.replace("unknown", "F32").splitlines():  # it has no name for that type
        assert line.split() in [own.split() for own in shown.splitlines()]
    assert rows(ours, "ps") == []
    reply = client_of(ours).generate("clerk", "Hi").response
    assert reply and reply.strip() in run(ours, "run", "--nowordwrap", "clerk", "Hi")
    ((name, _, _, processor, context, until),) = rows(ours, "ps")
    assert (name, processor, context) == ("clerk:latest", "100% CPU", "256") and "minutes" in until
    run(ours, "stop", "clerk")
    assert rows(ours, "ps") == []


def test_a_modelfile_gives_ollamas_prompt_and_ending(ours, theirs):
    def outcome(url, messages, **options):
        reply = client_of(url).chat("clerk", messages, options=options | {"num_thread": 1})
        return reply.prompt_eval_count, reply.done_reason, reply.eval_count

    text = client_of(ours).chat("clerk", user("Hi")).message.content
    stop = next(letter for letter in text[1:] if letter.isascii())
    endings = []
    for messages, options in (
        (user("Hi"), {}),
        (user("Hi"), {"stop": [stop]}),
        ([{"role": "system", "content": "Hm."}, *user("Hi")], {"num_predict": 3}),
    ):
        endings.append(outcome(ours, messages, **options))
        assert endings[-1] == outcome(theirs, messages, **options)
    assert [ending for _, ending, _ in endings] == ["length", "stop", "length"]


def test_one_client_chats_through_us_and_embeds_through_ollama(theirs):
    with in_a_thread(None, api_key=None, on_demand=True, fallback=theirs, loading={"threads": 1}) as server:
        client, options = client_of(server.url), {"num_thread": 1}
        assert client.chat("clerk", user("Hi")).done and server.metric("foredraft_tokens_total", "output")
        embeddings = client.embed("embedder", "Hi", options=options).embeddings
        assert embeddings == client_of(theirs).embed("embedder", "Hi", options=options).embeddings
        assert len(embeddings[0]) == 128
        assert {own.model for own in client.ps().models} == {"clerk:latest", "embedder:latest"}
        assert "embedding" in client.show("embedder").capabilities
        run(server.url, "stop", "embedder")
        wait_for(lambda: [own.model for own in client.ps().models] == ["clerk:latest"])
