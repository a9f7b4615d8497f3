"""Drives foredraft_worker.py in a process of its own, under any Python that has a foredraft."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Job = tuple[Sequence[Any], Mapping[str, Any], Mapping[str, Any]]  # prompts, sampling, speculation
Worker = Callable[[Job], dict[str, float]]


@contextmanager
def open_worker(load_arguments: Mapping[str, Any], release: Path | None = None) -> Iterator[Worker]:
    """A loaded and warm engine: this code's, or that of the Python at `release`."""
    with open_script("foredraft_worker.py", json.dumps(load_arguments, default=str), release) as ask:
        ask((["Once upon a time"], {"max_tokens": 24}, {}))
        yield ask


@contextmanager
def open_script(
    name: str, argument: str, release: Path | None
) -> Iterator[Callable[[Any], dict[str, float]]]:
    """A script of this folder, which answers each line of JSON with one."""
    command = [release or sys.executable, Path(__file__).with_name(name), argument]
    environment = os.environ | ({"PYTHONPATH": ""} if release else {})
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as process:

        def ask(job: Any) -> dict[str, float]:
            assert process.stdout
            print(json.dumps(job), file=process.stdin, flush=True)
            return dict(json.loads(process.stdout.readline()))

        yield ask
