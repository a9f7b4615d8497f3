"""Finds a model's files: in a folder, in the hub's cache, or by downloading them."""

import contextlib
import os
import re
from pathlib import Path

from foredraft.checkpoints.foreign import refuse_other_forms
from foredraft.errors import InputError

DESCRIPTION_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Source:
    """A model's folder. For a hub id, it holds only the description until `fetch` asks for more."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise InputError(f"a model is a hub id or a folder, not {name!r}")
        self.name = os.fspath(name)
        self.folder = Path(os.path.expanduser(self.name))
        self._on_hub = not os.path.isdir(self.folder)
        if os.path.isfile(self.folder):
            refuse_other_forms(self.name, self.folder)
            raise InputError(f"{self.name} is a file; give the folder with config.json and the safetensors")
        if self._on_hub:
            if not isinstance(name, str) or not _HUB_ID.fullmatch(self.name):
                raise InputError(f"there is no folder {self.name}; give a model's folder or its hub id")
            self.folder = self._download(list(DESCRIPTION_FILES), revision=None)

    def fetch(self, files: list[str]) -> None:
        missing = [file for file in files if not (self.folder / file).exists()]
        if missing and self._on_hub:
            self._download(missing, revision=self.folder.name)  # a snapshot is named after its commit

    def remote_tensor_names(self, file: str) -> list[str]:
        """From the file's header on the hub. Empty if that cannot be had."""
        if self._on_hub:
            from huggingface_hub import parse_safetensors_file_metadata

            with contextlib.suppress(Exception):  # fetching the file will say what is wrong
                return list(
                    parse_safetensors_file_metadata(self.name, file, revision=self.folder.name).tensors
                )
        return []

    def _download(self, files: list[str], revision: str | None) -> Path:
        # Imported late: it is slow to import, and folders do not need it.
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Silent(tqdm):
            def __init__(self, *args: object, **options: object) -> None:
                super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

        try:
            bars = tqdm if revision else Silent  # only weights take long enough to need a bar
            return Path(
                snapshot_download(self.name, revision=revision, allow_patterns=files, tqdm_class=bars)
            )
        except errors.GatedRepoError:
            remedy = "it is gated; accept its terms on huggingface.co, then run `hf auth login`"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            remedy = "there is no such folder or public model; check the spelling, or run `hf auth login`"
        except Exception as error:  # the hub's client passes on its HTTP library's errors unwrapped
            cause = str(error).strip().partition("\n")[0]
            remedy = (
                f"it is not a folder, and the download failed; check the name and the connection ({cause})"
            )
        raise InputError(f"cannot load {self.name}: {remedy}")
