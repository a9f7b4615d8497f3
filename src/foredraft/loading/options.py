"""The options of a load, which the library, the commands and the server all pass in one record."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from foredraft.backends.backend import BackendOptions
from foredraft.backends.choice import BACKENDS
from foredraft.backends.hardware import thread_count
from foredraft.cache.cache_dir import DEFAULT_GB
from foredraft.errors import InputError
from foredraft.loading.plan import Budget

ModelName = str | os.PathLike[str]
Corpus = Sequence[str | os.PathLike[str]] | None


@dataclass(frozen=True, kw_only=True)
class LoadOptions(BackendOptions):
    """`Engine.load`'s arguments other than the models, and the few that only a server sets."""

    cache_dir: ModelName | None = ""  # None asks the environment
    cache_dir_gb: float = DEFAULT_GB
    history: bool | None = False
    corpus: Corpus = None
    chat_template: ModelName | None = None
    downloads: bool = True  # whether draft="auto" may download a drafter
    # Whether it may take one that has learnt from private text, which its drafts could show to any client.
    private_drafters: bool = True
    budget: Budget = field(default_factory=Budget)
    # Each device's memory before any model was loaded on it, since a GPU reports only what is free now.
    device_memory: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {self.backend!r}")
        if self.history not in (True, False, None):
            raise InputError(f"history must be True or False, not {self.history!r}")
        thread_count(self.threads)
