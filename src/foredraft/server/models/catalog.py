"""The models that a request may choose from. Its `model` is only ever compared with their names."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath

from foredraft.checkpoints import ollama
from foredraft.checkpoints.inventory import hub_models
from foredraft.errors import InputError
from foredraft.server.models.listing import Listing, hub_listing, ollama_listing

_FRESH_SECONDS = 1  # for so long, a request trusts the last look at the disk if its model was there


class Catalog:
    """Reads the disk, so it is for worker threads."""

    def __init__(self, named: Sequence[Listing], on_demand: bool) -> None:
        self._named, self._on_demand = named, on_demand
        self.default = named[-1] if named else None
        self._found, self._looked = list[Listing](), -float("inf")
        self._hub_listing = lru_cache(maxsize=4096)(hub_listing)  # reading a GGUF header takes long
        self._lock = threading.Lock()

    def listings(self) -> list[Listing]:
        """As the disk has them now, so that a model that was just pulled or created needs no restart."""
        asked = time.perf_counter()
        with self._lock:
            if self._on_demand and self._looked < asked:
                started, taken = time.perf_counter(), {named.name for named in self._named}
                self._found = [found for found in self._on_disk() if found.name not in taken]
                self._looked = started
        return [*self._named, *self._found]

    def find(self, name: str) -> Listing | None:
        fresh = self._found if time.perf_counter() - self._looked < _FRESH_SECONDS else ()
        return _called(name, [*self._named, *fresh], whole=True) or _called(name, self.listings())

    def _on_disk(self) -> list[Listing]:
        found: list[Listing | None] = []
        for name, manifest in ollama.manifests().items():
            with suppress(InputError, OSError):  # Ollama leaves out a damaged manifest too
                found.append(ollama_listing(name, manifest))
        for model in hub_models():
            with suppress(OSError):  # it is being deleted
                found.append(self._hub_listing(model))
        return [listing for listing in found if listing]


def _called(name: str, listings: Sequence[Listing], whole: bool = False) -> Listing | None:
    """Names compare as Ollama's do. Unless `whole`, the last part of a path or a hub id will do as well."""
    wanted = comparable_name(name)
    matches = [listing for listing in listings if comparable_name(listing.name) == wanted]
    if not matches and not whole:
        others = (listing for listing in listings if listing.named or not listing.is_ollamas)
        matches = [other for other in others if comparable_name(PurePath(other.name).name) == wanted]
    return matches[0] if matches else None


def comparable_name(name: str) -> str:
    return ollama.full_name(name).lower()
