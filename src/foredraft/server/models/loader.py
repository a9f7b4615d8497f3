"""Loads the server's models on one thread pool, and decides how much of the memory budget each takes."""

from collections.abc import Callable

from foredraft.backends.hardware import memory_limit
from foredraft.backends.native.processor import open_processor
from foredraft.checkpoints import ollama
from foredraft.defaults import check_modelfile, context_limit
from foredraft.engine import Engine
from foredraft.errors import InputError
from foredraft.footprint import Footprint
from foredraft.loading import LoadOptions, assemble
from foredraft.server.http.request_log import log
from foredraft.server.models.listing import Listing, named_listing, open_listed
from foredraft.server.models.loaded_model import LoadedModel, Reservation
from foredraft.server.settings import SHARED_MEMORY, NamedModel, ServerSettings

MakeRoom = Callable[[Reservation], None]  # returns once other models have left so much free

_OTHER_BYTES = 128 << 20  # of each model: its tokenizer, its grammars' vocabulary and a pass's buffers
_LEAST_CONTEXT = 8192


class Loader:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._processor = settings, open_processor(settings.loading.get("threads"))
        self._several = settings.on_demand or len(settings.models) > 1
        self._budgets: dict[str, int] = {}

    def load_named(
        self, named: NamedModel, progress: Callable[[str], None], make_room: MakeRoom
    ) -> LoadedModel:
        """As the server starts. Nothing else may download."""
        engine, memory = self._engine(named.model, named.draft, progress, make_room, downloads=True)
        listing = named_listing(engine.checkpoint.description, named.name or engine.setup.model, named.draft)
        return LoadedModel(listing, engine, memory, self._settings)

    def load(self, listing: Listing, make_room: MakeRoom) -> LoadedModel:
        open_listed(listing)
        engine, memory = self._engine(listing.place, listing.draft, log.info, make_room, downloads=False)
        return LoadedModel(listing, engine, memory, self._settings)

    def _engine(
        self,
        model: str,
        draft: str | None,
        progress: Callable[[str], None],
        make_room: MakeRoom,
        downloads: bool,
    ) -> tuple[Engine, Reservation]:
        reservations: list[Reservation] = []

        def reserve(footprint: Footprint) -> int:
            tokens, reservation = self._sized(footprint, model)
            make_room(reservation)
            reservations.append(reservation)
            return tokens

        # "auto" takes a drafter only if it fits in this beside the model.
        memory = self._budget("cpu", memory_limit()) - (_OTHER_BYTES if self._several else 0)
        shared = {"processor": self._processor, "memory": max(memory, 1), "reserve": reserve}
        options = LoadOptions(**{**self._settings.loading, **shared}, progress=progress, downloads=downloads)
        engine = Engine(assemble(model, draft, options))
        try:
            check_modelfile(engine.checkpoint.modelfile)
        except InputError:
            engine.close()
            raise
        return engine, reservations[-1]

    def _budget(self, device: str, memory: int) -> int:
        """A GPU reports the memory that is free, which is all of it only until the first model loads."""
        usual = int(SHARED_MEMORY * memory) if self._several else memory
        return self._budgets.setdefault(device, min(self._settings.memory or usual, memory))

    def _sized(self, footprint: Footprint, model: str) -> tuple[int, Reservation]:
        """The tokens of a model's KV cache, and the memory that it then takes."""
        budget = self._budget(footprint.device, footprint.memory)
        if self._several:
            footprint = footprint._replace(weight_bytes=footprint.weight_bytes + _OTHER_BYTES)
        asked = self._settings.loading.get("cache_tokens")
        try:
            tokens = footprint.cache_tokens(asked, budget)
        except InputError as error:
            raise InputError(f"{error}{', or raise --memory-gb' if self._several else ''}") from None
        if self._several and asked is None:
            # Alone, a cache may take half of what the weights leave. Beside others, it takes a quarter.
            quarter = (budget - footprint.weight_bytes) // footprint.bytes_per_token // 4
            modelfile = ollama.find(model) if ollama.stored_name(model) else None
            wanted = (
                context_limit(modelfile, tokens) if modelfile and "num_ctx" in modelfile.parameters else 0
            )
            tokens = min(tokens, max(quarter, wanted, _LEAST_CONTEXT))
        return tokens, Reservation(footprint.total_bytes(tokens), footprint.device, budget)
