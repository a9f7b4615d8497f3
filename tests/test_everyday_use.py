"""The commands, from a tiny GGUF file, with each system's habits. Every wheel is tested with this file."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import urllib.request
from contextlib import contextmanager

import gguf
import numpy as np
import pytest
from support import PLAIN, save_tokenizer, user
from support.commands import run_here
from support.ggufs import tokenizer_keys, write_raw
from support.serving import wait_for
from support.without_torch import write_llama

from foredraft import Engine, Sampling

# Windows has no shell to expand these, so some programs do it themselves.
PROMPT = "~/café 語 * $PATH %PATH%"
GREEDY = ("--temperature", 0, "--max-tokens", 40)
# A redirected stream gets Windows' code page by default. This asks for one on every system.
ENVIRONMENT = {"PYTHONIOENCODING": "cp1252", "HF_HUB_OFFLINE": "1"}

# Runs a command, and presses Ctrl-C once the file "ctrl-c" appears. On Windows it has a console of its own.
INTERRUPTIBLE = """
import os, signal, threading, time
from foredraft.cli.main import main
def press():
    while not os.path.exists("ctrl-c"):
        time.sleep(0.02)
    os.kill(0, signal.CTRL_C_EVENT) if os.name == "nt" else os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell turns off in the background
threading.Thread(target=press, daemon=True).start()
main()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("use") / "my modèles 語"
    config = {
        "vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "eos_token_id": 2,
    }  # fmt: skip
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, weight in write_llama(folder, config, seed=0).items():
        if name == "lm_head.weight":
            weight[:3] = 0  # so that no special token ends a greedy reply
        kind = "Q8_0" if weight.ndim == 2 else "F32"
        blocks = gguf.quantize(weight.astype(np.float32), gguf.GGMLQuantizationType[kind])
        tensors[names.get_name(name, try_suffixes=(".weight",))] = blocks, kind
    keys = {
        "context_length": 16384, "embedding_length": 64, "block_count": 2, "feed_forward_length": 96,
        "attention.head_count": 4, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6,
    }  # fmt: skip
    save_tokenizer(folder)
    keys = {f"llama.{key}": value for key, value in keys.items()} | tokenizer_keys(folder)
    return write_raw(folder / "tiny é.gguf", "llama", keys, tensors)


def plain(model, messages):
    with Engine.load(model) as engine:
        return engine.generate(messages, Sampling(0, max_tokens=40), PLAIN)


def run(*arguments, stdin=b""):
    """The installed command where there is one. Its output stays bytes."""
    script = shutil.which("foredraft", path=sysconfig.get_path("scripts"))
    command = [*([script] if script else [sys.executable, "-m", "foredraft"]), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=os.environ | ENVIRONMENT)
    assert done.returncode == 0, done.stderr.decode()
    return done


@contextmanager
def started(folder, *arguments):
    with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
        process = subprocess.Popen(
            [sys.executable, "-c", INTERRUPTIBLE, *map(str, arguments)],
            cwd=folder,
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print((folder / "err").read_text("utf-8"))


def test_drafted_ids_are_plain_ones_and_a_second_run_finds_its_prompt_on_disk(model, tmp_path):
    cache, prompt = tmp_path / "mon cache é", PROMPT * 4
    command = ("generate", prompt, "--model", model, "--draft", model, "--policy", "fixed", *GREEDY, "--json")
    first, second = (json.loads(run(*command, "--cache-dir", cache).stdout) for _ in range(2))
    assert first["token_ids"] == second["token_ids"] == plain(model, user(prompt)).token_ids
    assert first["stats"]["accepted"] > 20
    assert first["stats"]["cached_tokens"] == 0 and second["stats"]["cached_tokens"] >= 96


def test_a_piped_chat_reads_and_writes_utf8_and_saves_to_a_native_path(model, tmp_path):
    saved = tmp_path / "ma conversation é.json"
    typed = f'{PROMPT}\r\n/save "{saved}"\r\n/save {tmp_path / "bare.json"}\r\n'
    done = run("chat", "--model", model, "--draft", model, *GREEDY, stdin=typed.encode())
    assert done.stdout.decode() == plain(model, user(PROMPT)).text + "\n"
    assert saved.name in done.stderr.decode()
    assert saved.read_bytes() == (tmp_path / "bare.json").read_bytes() and b"\r" not in saved.read_bytes()
    assert json.loads(saved.read_bytes())["messages"][0]["content"] == PROMPT


def test_a_killed_batch_resumes(model, tmp_path):
    prompts = "".join(json.dumps({"prompt": f"{PROMPT} {index}"}) + "\r\n" for index in range(128)).encode()
    source, output = tmp_path / "questions é.jsonl", tmp_path / "réponses 語.jsonl"
    source.write_bytes(prompts)
    command = ("generate", "--model", model, "--draft", model, *GREEDY, "--output", output)
    with started(tmp_path, *command, "--input", source):
        wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") > 2)
    assert output.read_bytes().count(b"\n") < 128
    with output.open("ab") as file:
        file.write(b'{"format_version": 1, "id')  # so that the next run has to replace the file
    run(*command, "--input", "-", stdin=prompts)
    answers = sorted(map(json.loads, output.read_bytes().split(b"\n")[:-1]), key=lambda answer: answer["id"])
    assert [answer["id"] for answer in answers] == list(range(1, 129)) and b"\r" not in output.read_bytes()
    for index in (0, 127):
        assert answers[index]["text"] == plain(model, user(f"{PROMPT} {index}")).text


def test_ctrl_c_stops_a_reply_quietly(model, tmp_path):
    endless = ("--temperature", 0, "--max-tokens", 16000, "--policy", "off")
    with started(tmp_path, "generate", "Go", "--model", model, *endless) as process:
        wait_for(lambda: (tmp_path / "out").stat().st_size or process.poll() is not None)
        (tmp_path / "ctrl-c").touch()
        assert process.wait(60) == 130
    assert b"Traceback" not in (tmp_path / "err").read_bytes()


def test_the_server_answers_keeps_its_port_and_leaves_on_ctrl_c(model, tmp_path):
    with started(tmp_path, "serve", "--model", model, "--draft", model, "--port", 0) as process:
        url, port = wait_for(
            lambda: re.findall(r"Serving on (http\S+:(\d+))", (tmp_path / "err").read_text("utf-8"))
        )[0]
        body = json.dumps({"messages": user(PROMPT), "temperature": 0, "max_tokens": 40}).encode()
        with urllib.request.urlopen(f"{url}/v1/chat/completions", body) as response:
            text = json.load(response)["choices"][0]["message"]["content"]
        assert text.strip() == plain(model, user(PROMPT)).text.strip()
        assert "cannot listen" in run_here("serve", "--model", model, "--port", port, status=2).stderr
        (tmp_path / "ctrl-c").touch()
        assert process.wait(60) == 0


def test_a_hub_cache_without_links_whose_file_is_deleted_while_loaded(model, tmp_path, monkeypatch):
    repo = tmp_path / "models--owner--repo"
    (snapshot := repo / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(snapshot.name)
    shutil.copy(model, snapshot / "tiny-Q8_0.gguf")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with Engine.load("owner/repo:Q8_0") as engine:
        (snapshot / "tiny-Q8_0.gguf").unlink()
        reply = engine.generate(user(PROMPT), Sampling(0, max_tokens=40))
    assert reply.token_ids == plain(model, user(PROMPT)).token_ids


@pytest.mark.parametrize("path", [r"C:\no such\a.gguf", "C:/no-such/a.gguf", r"d:\no-such", r".\no-such"])
def test_a_missing_windows_path_is_not_taken_for_a_hub_id(path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert (
        f"there is no file or folder {path}" in run_here("generate", "Hi", "--model", path, status=2).stderr
    )
