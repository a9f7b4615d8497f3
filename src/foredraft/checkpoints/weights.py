"""Reads tensors from single or sharded safetensors files."""

import json
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foredraft.checkpoints.files import read_object
from foredraft.checkpoints.hub import Source
from foredraft.errors import InputError

_DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}


@dataclass(frozen=True)
class Tensor:
    """A tensor that is still on disk."""

    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def mapped(self) -> NDArray[Any]:
        """A view of the file, which leaves memory as soon as it is dropped."""
        return np.memmap(self.path, _DTYPES[self.dtype], "r", self.offset, self.shape)

    def read(self) -> NDArray[Any]:
        count = int(np.prod(self.shape))
        return np.fromfile(self.path, _DTYPES[self.dtype], count, offset=self.offset).reshape(self.shape)


class RowReader:
    """Reads rows of a matrix from its file when asked. A token needs one row of a very large table."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._dtype = tensor, _DTYPES[tensor.dtype]
        self._row_bytes = tensor.shape[1] * self._dtype.itemsize
        self._file = os.open(tensor.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._version = self._current_version()

    def __getitem__(self, rows: Sequence[int]) -> NDArray[Any]:
        size, start = self._row_bytes, self._tensor.offset
        data = b"".join([os.pread(self._file, size, start + row * size) for row in rows])
        if self._current_version() != self._version:
            raise InputError(f"{self._tensor.path} was overwritten while in use; load the model again")
        return np.frombuffer(data, self._dtype).reshape(len(rows), -1)

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file)
        return status.st_mtime_ns, status.st_size


class Weights:
    """Hands out a checkpoint's tensors, checked against the shapes that the model expects."""

    def __init__(self, source: Source) -> None:
        self._name = source.name
        files = _weight_files(source.folder)
        source.fetch(files)
        if not all((source.folder / file).exists() for file in files):  # an index left over from shards
            source.fetch(["model.safetensors"])
            files = _weight_files(source.folder)
        self._tensors = {tensor.name: tensor for file in files for tensor in _list(source.folder / file)}
        self._unused = set(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise InputError(f"{self._name} lacks the tensor {name}; download or export it again")
        if tensor.shape != shape:
            raise InputError(
                f"{self._name}: {name} has shape {tensor.shape}, but config.json implies {shape}"
            )
        if tensor.dtype not in _DTYPES:
            raise InputError(f"{self._name}: {name} is {tensor.dtype}; use a bf16, f16 or f32 checkpoint")
        self._unused.discard(name)
        return tensor

    def refuse_unused(self, harmless_suffixes: tuple[str, ...]) -> None:
        """A tensor that nothing took means that the model is not the one its config describes."""
        unused = sorted(name for name in self._unused if not name.endswith(harmless_suffixes))
        if unused:
            raise InputError(
                f"{self._name} has the tensor {unused[0]}, which its config.json does not explain"
            )


def _weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return ["model.safetensors"]
    shards = read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(f, str) and Path(f).name == f for f in shards.values()
    ):
        raise InputError(f"{index} must have a weight_map from tensors to files in the same folder")
    return sorted(set(shards.values()))


def _list(path: Path) -> list[Tensor]:
    if not path.is_file():
        raise InputError(f"{path} is missing; the weights must be there, in safetensors form")
    try:
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
            with safe_open(path, framework="numpy"):  # checks the header against the file's size
                header_size = int.from_bytes(start, "little")
                header = json.loads(file.read(header_size))
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged; download it again ({error})") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    header.pop("__metadata__", None)
    return [
        Tensor(name, path, 8 + header_size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    ]
