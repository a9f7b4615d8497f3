"""Downloads that nobody asked for by name: each is announced, and none may hold up the command.

The hub's client waits as long as HF_HUB_ETAG_TIMEOUT says, retries, and has no limit on finding a host. So
its calls run on a thread that can be left behind.
"""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from foredraft.checkpoints.hub import hub_client, progress_bar
from foredraft.errors import InputError

ANSWER_SECONDS = 1.8  # for a list of files, a file's size, or a config
STALL_SECONDS = 60  # for each piece of a file, which the client reports ten megabytes at a time
_TICK = 0.1  # seconds
_THREAD = "foredraft-download"

Result = TypeVar("Result")


class Downloader:
    """Once the hub has not answered, it is not asked again."""

    def __init__(self, announce: Callable[[str], None], allowed: bool = True) -> None:
        self._announce = announce
        self._refusal = None if allowed else "it is not on this machine"
        self._silent_ticks = 0  # since the hub last sent something

    def files(self, repo: str, revision: str | None = None) -> dict[str, int | None]:
        """With their sizes, which a mirror may not give."""
        record = self._ask(repo, lambda hub: hub.model_info(repo, revision=revision, files_metadata=True))
        return {file.rfilename: file.size for file in record.siblings or ()}

    def announce(self, repo: str, revision: str, sizes: Mapping[str, int | None]) -> None:
        total = sum(size or self._size_of(repo, revision, file) for file, size in sizes.items())
        what = f"{repo}'s {next(iter(sizes))}" if all(file.endswith(".gguf") for file in sizes) else repo
        self._announce(
            f"Downloading {what} ({total / 1e6:,.0f} MB) to draft with; --draft none does without it"
        )

    def fetch(self, repo: str, revision: str | None, file: str, patience: float | None = None) -> Path:
        """Gives the file's place in the hub's cache."""

        def download(hub: Any) -> str:
            bar = progress_bar(hub, file.endswith((".gguf", ".safetensors")), self._hear)
            return str(hub.hf_hub_download(repo, file, revision=revision, tqdm_class=bar))

        return Path(self._ask(repo, download, patience))

    def fetch_large(self, repo: str, revision: str, files: Sequence[str]) -> list[Path]:
        return [self.fetch(repo, revision, file, STALL_SECONDS) for file in files]

    def _size_of(self, repo: str, revision: str, file: str) -> int:
        def ask(hub: Any) -> int:
            return int(hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, revision=revision)).size or 0)

        return self._ask(repo, ask)

    def _hear(self) -> None:
        if self._refusal:
            raise InputError(self._refusal)  # ends a download that was given up
        self._silent_ticks = 0

    def _ask(self, repo: str, call: Callable[[Any], Result], patience: float | None = None) -> Result:
        self._hear()
        outcome = Future[Result]()

        def run(hub: Any) -> None:
            try:
                outcome.set_result(call(hub))
            except Exception as error:
                outcome.set_exception(error)

        with hub_client(repo) as hub:
            from huggingface_hub import hf_api  # noqa: F401  # its slow import is no silence of the hub's

            for handler in logging.getLogger(hub.__name__).handlers:
                handler.addFilter(_is_from_elsewhere)
            thread = threading.Thread(target=run, args=[hub], name=_THREAD, daemon=True)
            thread.start()
            while not outcome.done() and self._silent_ticks * _TICK < (patience or ANSWER_SECONDS):
                self._silent_ticks += 1
                thread.join(_TICK)
            error = outcome.exception() if outcome.done() else TimeoutError()
            if error is None or isinstance(error, hub.errors.HfHubHTTPError):  # a refusal is an answer too
                return outcome.result()
        cause = error.strerror if isinstance(error, OSError) else None  # such as a full disk
        self._refusal = f"it cannot be downloaded: {cause or 'the hub is out of reach'}"
        raise InputError(self._refusal)


def _is_from_elsewhere(record: logging.LogRecord) -> bool:
    """A thread that was left behind goes on retrying, and would say so in the middle of a reply."""
    return record.threadName != _THREAD
