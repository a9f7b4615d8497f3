"""Runs the real `ollama`, from OLLAMA_BIN or the PATH, on loopback and with a store of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import httpx
import pytest


class Ollama:
    def __init__(self, program, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            host = f"127.0.0.1:{free.getsockname()[1]}"
        self.program, self.folder, self.store = program, folder, folder / "store"
        self.client = httpx.Client(base_url=f"http://{host}", timeout=120, trust_env=False)
        own = {"HOME": folder, "OLLAMA_MODELS": self.store, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": 1}
        self.environment = os.environ | {name: str(value) for name, value in own.items()}

    def create(self, name, source):
        """From a GGUF file, or through Ollama's own converter from a folder of safetensors."""
        (modelfile := self.folder / "Modelfile").write_text(f"FROM {source}\n", encoding="utf-8")
        command = [self.program, "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-500:]

    def ids(self, name, text):
        """How many tokens the model reads for the text, and their ids, which lack an added BOS."""
        reply = self._generate(name, text, template="{{ .Prompt }}")
        return reply["prompt_eval_count"], reply["context"]

    def logprobs(self, name, text):
        """Of the ten likeliest next tokens. There are none if the best is only part of a character."""
        reply = self._generate(name, text, raw=True, logprobs=True, top_logprobs=10)
        return [one["logprob"] for first in reply.get("logprobs", ()) for one in first["top_logprobs"]]

    def _generate(self, name, text, **fields):
        options = {"num_predict": 1, "temperature": 0, "num_thread": 1, "num_ctx": 512}
        asked = {"model": name, "prompt": text, "stream": False, "keep_alive": 0, "options": options}
        return self.client.post("/api/generate", json=asked | fields).raise_for_status().json()


@contextlib.contextmanager
def running_ollama(folder):
    if not (program := shutil.which("ollama", path=os.environ.get("OLLAMA_BIN"))):
        pytest.skip("needs ollama")
    ollama = Ollama(program, folder)
    with (folder / "log").open("wb") as log, ollama.client:
        server = subprocess.Popen([program, "serve"], env=ollama.environment, stdout=log, stderr=log)
        try:
            while server.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    ollama.client.get("/api/version")
                    break
                time.sleep(0.1)
            yield ollama
        finally:
            server.terminate()
            server.wait()
