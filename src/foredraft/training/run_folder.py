"""An unfinished run's files. Each is written whole, so a killed run can resume."""

import io
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from foredraft.errors import InputError, file_errors
from foredraft.export.destination import LOCK_FILE, check_destination, nearest_existing
from foredraft.files.reading import read_object
from foredraft.files.writing import exclusive, json_bytes, private_folder, save
from foredraft.training.job import Display

FORMAT_VERSION = 1


class RunFolder:
    """The folder `out/unfinished`, which one process holds for a run until its result is saved."""

    def __init__(
        self, out: Path, settings: Mapping[str, Any], overwrite: bool, improves: bool = False
    ) -> None:
        """A run that `improves` what is in `out` may replace that, but not another unfinished run."""
        self.path = out / "unfinished"
        self._out, self._overwrite, self._may_replace = out, overwrite, overwrite or improves
        self._settings = {"format_version": FORMAT_VERSION, **settings}
        self.resumes = self._check()

    def __enter__(self) -> "RunFolder":
        busy = f"another process is training into {self._out}; choose another --out"
        with ExitStack() as stack:
            with file_errors("write", self._out):
                self._out.mkdir(parents=True, exist_ok=True)
                if self._settings.get("private"):
                    private_folder(self._out)
                stack.enter_context(exclusive(self._out / LOCK_FILE, busy))
            self.resumes = self._check()  # again: another run may have ended since
            if not self.resumes:
                self.remove()
                self.path.mkdir(exist_ok=True)
                save(self.path / "run.json", json_bytes(self._settings | {"overwrite": self._overwrite}))
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock, suppress(OSError):
            if not self.shards():  # it has nothing to resume, and would stand in a corrected command's way
                self.remove()

    def require_disk(self, needed: int, display: Display) -> None:
        """States the most bytes that the run takes, and refuses it if the disk lacks the rest of them."""
        held = sum(path.stat().st_size for path in self.shards())
        free = shutil.disk_usage(nearest_existing(self._out)).free
        display.say(f"Training needs up to {needed / 1e9:.1f} GB of disk in {self._out} until it ends")
        if needed - held > free:
            raise InputError(f"only {free / 1e9:.1f} GB of disk is free; make room, or lower --tokens")

    def say_if_resumed(self, display: Display) -> None:
        if self.resumes:
            display.say(f"Going on with the unfinished run in {self._out}")

    def shards(self) -> list[Path]:
        return sorted(self.path.glob("shard-*.safetensors"))

    def add_shard(self, data: bytes) -> Path:
        path = self.path / f"shard-{len(self.shards()):06}.safetensors"
        save(path, data)
        return path

    def store(self, name: str, value: Mapping[str, Any]) -> None:
        data = io.BytesIO()
        torch.save(value, data)
        save(self.path / f"{name}.pt", data.getvalue())

    def load(self, name: str) -> dict[str, Any] | None:
        path = self.path / f"{name}.pt"
        try:
            return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None
        except Exception:  # unpickling can fail in any way
            raise InputError(f"{path} is damaged; remove it, and the run goes on without it") from None

    def remove(self) -> None:
        if (self.path / "run.json").exists():
            with tempfile.TemporaryDirectory(prefix=".", dir=self._out) as bin_folder:
                self.path.rename(Path(bin_folder, "run"))  # at once, so that no half of a run is resumed

    def _check(self) -> bool:
        """Returns whether there is a run to resume, and refuses a folder that holds something else."""
        check_destination(self._out, overwrite=True)
        if not (self.path / "run.json").exists():
            if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
                raise InputError(f"{self.path} is not a training run's; move it, or choose another --out")
            check_destination(self._out, self._may_replace)
            return False
        try:
            saved = read_object(self.path / "run.json")
        except InputError:
            saved = {}
        changed = [key for key, value in self._settings.items() if saved.get(key) != value]
        if changed and not self._overwrite:
            raise InputError(
                f"{self._out} holds an unfinished run whose {changed[0]} is {saved.get(changed[0], 'lost')}; "
                "repeat its command to go on, or give --overwrite to start again"
            )
        if (self._out / "config.json").exists():  # a head was put here since the run began
            check_destination(self._out, self._may_replace or saved.get("overwrite") is True)
        return not changed
