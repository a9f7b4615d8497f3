"""A training run's options, and the interface that shows its progress."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from foredraft.errors import InputError

MAX_HEADS = 8
_USUAL_EPOCHS = {"eagle3": 6, "mtp": 6, "draft": 3}  # by kind. More would only memorise a small corpus.


@dataclass(frozen=True)
class Job:
    """The settings of one training run. docs/training.md describes them, as `foredraft train`'s flags."""

    model: str
    out: Path | None = None
    data: Path | None = None
    minutes: float = 60
    tokens: int = 500_000
    epochs: int | None = None
    weights: str = "q8"
    threads: int | None = None
    seed: int = 0
    overwrite: bool = False
    kind: str = "eagle3"
    heads: int = 1
    draft: str = "auto"
    history: bool = False
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        if self.kind not in _USUAL_EPOCHS:
            raise InputError(f"--kind must be draft, eagle3 or mtp, not {self.kind!r}")
        if self.kind != "draft" and (self.draft != "auto" or self.history):
            raise InputError("--draft and --history need --kind draft")
        if self.cache_dir and not self.history:
            raise InputError("--cache-dir says where the history is; add --history to learn from it")
        if self.kind != "draft" and not self.out:
            raise InputError(
                "a head needs --out, its folder; --kind draft trains a small model, and needs none"
            )
        if not 0 < self.minutes < math.inf or min(self.tokens, self.most_epochs) < 1:
            raise InputError("--minutes, --tokens and --epochs must be positive numbers")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}")
        if not 1 <= self.heads <= (MAX_HEADS if self.kind == "mtp" else 1):
            raise InputError(f"--heads must be from 1 to {MAX_HEADS}, and more than 1 needs --kind mtp")
        from foredraft.backends.native.packing import check_weight_format  # too slow to import for --help

        check_weight_format("weights", self.weights)

    @property
    def most_epochs(self) -> int:
        return _USUAL_EPOCHS[self.kind] if self.epochs is None else self.epochs

    def settings(self, data: Sequence[object]) -> dict[str, Any]:
        """What must be unchanged for a run to resume. `data` is the texts of its data file."""
        digest = hashlib.sha256()
        for text in data:
            digest.update(json.dumps(text).encode())
        names = "model", "kind", "heads", "weights", "seed", "minutes", "tokens"
        settings = {name: getattr(self, name) for name in names}
        return settings | {"epochs": self.most_epochs, "data": digest.hexdigest()[:16] if data else None}


class Display(Protocol):
    def say(self, line: str) -> None: ...

    def advance(self, stage: str, share: float) -> None: ...


class Silent:
    def say(self, line: str) -> None:
        pass

    def advance(self, stage: str, share: float) -> None:
        pass
