"""The draft models that `foredraft train --kind draft` has distilled, filed under their targets' weights."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import platformdirs

from foredraft.checkpoints.checkpoint import Description
from foredraft.checkpoints.weights import list_tensors
from foredraft.errors import InputError
from foredraft.files.reading import read_settings

FORMAT_VERSION = 1
RECORD_FILE = "training.json"
_SAMPLED_BYTES = 256  # of each matrix. Fine-tuning or quantizing changes them, and reading them is quick.


def store_folder() -> Path:
    return platformdirs.user_data_path("foredraft", appauthor=False) / "drafters"


class Folders(NamedTuple):
    """Where a target's drafters lie, best first."""

    private: Path  # for one that has learnt from a user's text
    shared: Path


def folders_for(target: Description) -> Folders:
    digest = weights_digest(target)
    return Folders(store_folder() / f"{digest}-private", store_folder() / digest)


def weights_digest(model: Description) -> str:
    """Identifies a model's weights, whatever their files are called and wherever they lie.

    Stored drafters are found by it, so it must never change.
    """
    list_tensors(model.source)  # fetches and opens the files
    digest = hashlib.sha256()
    for tensor in sorted(model.source.stored_tensors, key=lambda tensor: tensor.name):
        if tensor.file and len(tensor.shape) > 1:
            digest.update(tensor.file.read_bytes(tensor.offset, _SAMPLED_BYTES))
    return digest.hexdigest()[:16]


def is_distilled(folder: Path) -> bool:
    return _record(folder).get("kind") == "draft"


def is_private(folder: Path) -> bool:
    """Whether a folder holds a drafter that has learnt from a user's text."""
    return is_distilled(folder) and _record(folder).get("private") is not False


def open_distilled(folder: Path) -> Description:
    if _record(folder).get("format_version") != FORMAT_VERSION:
        raise InputError(f"its {RECORD_FILE} is missing, or in a format that this foredraft does not know")
    return Description(folder)


def _record(folder: Path) -> dict[str, object]:
    """What training recorded. Other programs' files of that name may hold anything."""
    try:
        return read_settings(folder / RECORD_FILE)
    except InputError:
        return {}
