"""Guards the folder that a head or a distilled drafter is saved into."""

import os
from pathlib import Path

from foredraft.checkpoints.checkpoint import head_kind
from foredraft.errors import InputError, file_errors
from foredraft.files.reading import read_settings
from foredraft.loading.distilled import is_distilled

LOCK_FILE = ".training.lock"


def nearest_existing(out: Path) -> Path:
    return next(path for path in (out, *out.resolve().parents) if path.exists())


def check_destination(out: Path, overwrite: bool) -> None:
    with file_errors("write", out):
        nearest = nearest_existing(out)
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is not a folder that can be written; choose another --out")
        occupied = out.exists() and any(path.name != LOCK_FILE for path in out.iterdir())
    config = read_settings(out / "config.json")
    if config and not head_kind(config) and not is_distilled(out):
        raise InputError(f"{out} holds a model, which would be replaced; choose another --out")
    if occupied and not overwrite:
        raise InputError(f"{out} is not empty; choose another --out, or give --overwrite")
