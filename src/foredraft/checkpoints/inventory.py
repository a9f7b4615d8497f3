"""The models that are already on this machine. Nothing here reaches the network."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from foredraft.checkpoints import ollama
from foredraft.checkpoints.gguf_files import parts_of, tagged_models
from foredraft.checkpoints.hub import cached_snapshots, files_in, has_weights, weight_files
from foredraft.errors import InputError


class LocalModel(NamedTuple):
    name: str  # as `Engine.load` takes it
    place: str | Path  # the same model, named so that opening it asks no hub
    size: int  # of its weights, in bytes


def local_models() -> list[LocalModel]:
    return [*hub_models(), *map(_in_ollamas_store, ollama.manifests())]


def hub_models() -> list[LocalModel]:
    from huggingface_hub.constants import HF_HUB_CACHE

    found: dict[str, LocalModel] = {}
    for root in sorted(Path(HF_HUB_CACHE).glob("models--*")):
        repo = root.name.removeprefix("models--").replace("--", "/")
        for snapshot in cached_snapshots(repo, None):
            for model in _in_snapshot(repo, snapshot):
                found.setdefault(model.name, model)
    return list(found.values())


def _in_ollamas_store(name: str) -> LocalModel:
    size = 0
    with contextlib.suppress(InputError):  # opening it will say what is wrong
        size = _size(ollama.find(name).files)
    return LocalModel(name, ollama.PREFIX + name, size)


def _in_snapshot(repo: str, snapshot: Path) -> Iterator[LocalModel]:
    with contextlib.suppress(InputError):  # a damaged index is no reason to list nothing
        if has_weights(snapshot):
            files = weight_files(snapshot)
            size = _size([snapshot / file for file in files]) or _size([snapshot / "pytorch_model.bin"])
            yield LocalModel(repo, snapshot, size)
    for tag, file in tagged_models(files_in(snapshot)).items():
        yield LocalModel(
            f"{repo}:{tag}", snapshot / file, _size([snapshot / part for part in parts_of(file)])
        )


def _size(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())
