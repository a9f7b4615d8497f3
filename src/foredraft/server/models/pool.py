"""The models in memory. They load when asked for, and go when they are idle or their memory is needed.

One thread loads, one model at a time, in the order in which they were asked for. A load that needs the memory
of models in use waits for their requests to end, and until then they take no new ones. So no model starves.
"""

import asyncio
import gc
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from foredraft.backends.native.processor import open_processor
from foredraft.chat.defaults import check_modelfile
from foredraft.engine import Engine
from foredraft.errors import InputError
from foredraft.loading.build import ModelLoader
from foredraft.loading.options import LoadOptions
from foredraft.loading.plan import Budget, LoadPlan
from foredraft.server.http.failures import ApiError
from foredraft.server.http.request_log import log
from foredraft.server.models.driver import Driver
from foredraft.server.models.listing import Listing, named_listing
from foredraft.server.models.loaded_model import LoadedModel
from foredraft.server.settings import NamedModel, ServerSettings

Ticket = Future[LoadedModel]

_RETRY_SECONDS = 30  # after a load has failed, so that a damaged model does not keep driving others out
_LONGEST_WAIT = 3600


class _Unwanted(BaseException):
    """Ends a load whose requests have all gone. It is no Exception, so nothing takes it for a failure."""


class ModelPool:
    """Loads the server's models for the requests that wait, and unloads them, within one memory budget."""

    def __init__(self, settings: ServerSettings, driver: Driver) -> None:
        self._settings, self._driver = settings, driver
        self._device_memory: dict[str, int] = {}
        self._options = LoadOptions(
            **settings.loading,
            processor=open_processor(settings.loading.get("threads")),  # one thread pool for all the models
            private_drafters=False,
            budget=Budget(settings.memory, settings.has_several_models),
            device_memory=self._device_memory,
        )
        self._changed = threading.Condition()  # guards what follows, and is never held for long
        self._loaded: dict[Listing, LoadedModel] = {}
        self._leaving: set[LoadedModel] = set()  # they take no new requests, as a load needs their memory
        self._waiting: dict[Ticket, Listing] = {}  # oldest first
        self._failed: dict[Listing, tuple[float, str]] = {}  # until when it is not tried again, and why
        self._stopping = False
        self._closing = threading.Lock()
        self.loads = 0
        self.thread = threading.Thread(target=self._run, name="foredraft-loader", daemon=True)

    def start(self) -> None:
        self.thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self.thread.join()

    async def hold(
        self, listing: Listing, holding: ExitStack, keep_alive: float | None = None
    ) -> LoadedModel:
        """Waits for a model, which stays until `holding` is closed and then for `keep_alive` seconds.

        A failed load is an InputError.
        """
        ticket = Ticket()
        with self._changed:
            until, why = self._failed.get(listing, (0.0, ""))
            if why and time.monotonic() < until:
                raise InputError(why)
            self._waiting[ticket] = listing
            self._admit()
            crowded = len(self._waiting) > self._settings.max_queue
        holding.callback(self._release, ticket)
        if crowded:
            raise ApiError(429, "too many requests are waiting for models; try again", code="queue_full")
        model = await asyncio.wrap_future(ticket)
        if listing.named:
            model.keep_alive = float("inf")  # even if `unload` has just been called
        elif keep_alive is not None:
            model.keep_alive = keep_alive
        return model

    def _release(self, ticket: Ticket) -> None:
        with self._changed:
            if not self._waiting.pop(ticket, None) and not ticket.cancelled() and not ticket.exception():
                ticket.result().holders -= 1
                ticket.result().last_used = time.monotonic()
            self._changed.notify_all()

    def unload(self, listing: Listing) -> None:
        """Has the model unloaded as soon as no request is using it."""
        with self._changed:
            for model in self._loaded.values():
                if model.name == listing.name:  # in whichever version
                    model.keep_alive = 0
            self._changed.notify_all()

    def loaded(self) -> dict[Listing, LoadedModel]:
        with self._changed:
            return {
                listing: model
                for listing, model in self._loaded.items()
                if model.holders or seconds_left(model) > 0
            }

    @contextmanager
    def inspecting(self) -> Iterator[dict[Listing, LoadedModel]]:
        """Gives the loaded models, and keeps them from being closed during the block. For worker threads."""
        with self._closing:
            yield self.loaded()

    def load_named(self, named: NamedModel, progress: Callable[[str], None]) -> Listing:
        """Loads a model that --model names, on the calling thread. Only this load may download."""
        engine, plan = self._load(named.model, named.draft, replace(self._options, progress=progress))
        # Grammars need this. It holds the GIL for a second, so a load beside running requests omits it.
        with suppress(InputError):  # only the requests that need it will fail
            _ = engine.chat.grammars
        listing = named_listing(engine.checkpoint.description, named.name or engine.setup.model, named.draft)
        self._add(LoadedModel(listing, engine, plan, self._settings))
        return listing

    def _load(
        self, model: str, draft: str | None, options: LoadOptions, wanted: Listing | None = None
    ) -> tuple[Engine, LoadPlan]:
        """Plans, makes room and builds. The load is given up if no request waits for `wanted` any more."""
        with ModelLoader(model, draft, options) as loader:
            check_modelfile(loader.checkpoint.modelfile)
            while True:
                plan = loader.plan()
                self._device_memory.setdefault(plan.footprint.device, plan.footprint.device_memory)
                self._make_room(wanted, plan)
                if parts := loader.build(plan):
                    return Engine(parts), plan

    def _add(self, model: LoadedModel) -> None:
        with self._changed:
            self.unload(model.listing)  # an older version, which no request can ask for
            self._loaded[model.listing], model.last_used = model, time.monotonic()
            self.loads += 1
            self._admit()

    def _admit(self) -> None:
        """Hands each waiting request its model, if that is ready."""
        for ticket, listing in list(self._waiting.items()):
            model = self._loaded.get(listing)
            if model and model not in self._leaving:
                del self._waiting[ticket]
                if ticket.set_running_or_notify_cancel():
                    model.holders += 1
                    ticket.set_result(model)
        self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                while not (self._stopping or self._waiting) and (pause := self._until_expiry()) > 0:
                    self._changed.wait(pause)
                if self._stopping:
                    return
            self._close(self._take_expired(), "it was idle")
            with self._changed:
                wanted = next(iter(self._waiting.values()), None)
            if wanted:
                self._load_for_waiting(wanted)
            gc.collect()  # a tokenizer takes up to hundreds of megabytes, and may hang in a cycle

    def _idle(self) -> list[LoadedModel]:
        return [model for model in self._loaded.values() if not model.holders]

    def _until_expiry(self) -> float:
        return min([_LONGEST_WAIT, *map(seconds_left, self._idle())])

    def _take_expired(self) -> list[LoadedModel]:
        with self._changed:
            return [self._loaded.pop(model.listing) for model in self._idle() if seconds_left(model) <= 0]

    def _load_for_waiting(self, listing: Listing) -> None:
        started = time.perf_counter()
        options = replace(self._options, progress=log.info, downloads=False)
        if not listing.named:  # these are for the named models alone
            options = replace(options, chat_template=None, mmproj=None)
        try:
            engine, plan = self._load(listing.place, listing.draft, options, listing)
            self._add(LoadedModel(listing, engine, plan, self._settings))
        except _Unwanted:
            log.info("%s was not loaded, as its requests had gone", listing.name)
        except BaseException as error:  # a library's panic in Rust is no Exception, and this thread must live
            expected = isinstance(error, InputError)
            log.error("%s cannot be loaded: %s", listing.name, error, exc_info=not expected)
            self._refuse(listing, str(error) if expected else "the server's log has the cause")
        else:
            seconds, gigabytes = time.perf_counter() - started, plan.total_bytes / 1e9
            log.info("loaded %s in %.1fs, with %.2f GB reserved", listing.name, seconds, gigabytes)

    def _refuse(self, listing: Listing, why: str) -> None:
        with self._changed:
            now = time.monotonic()
            recent = {failed: entry for failed, entry in self._failed.items() if now < entry[0]}
            self._failed = recent | {listing: (now + _RETRY_SECONDS, why)}
            for ticket in [ticket for ticket, wanted in self._waiting.items() if wanted == listing]:
                del self._waiting[ticket]
                if ticket.set_running_or_notify_cancel():
                    ticket.set_exception(InputError(why))

    def _make_room(self, wanted: Listing | None, needed: LoadPlan) -> None:
        with self._changed:
            try:
                while True:
                    if self._stopping or (wanted and wanted not in self._waiting.values()):
                        raise _Unwanted
                    going = self._in_the_way(needed)
                    if not any(model.holders for model in going):
                        break
                    self._leaving.update(going)
                    self._changed.wait()
                for model in going:
                    del self._loaded[model.listing]
            finally:
                self._leaving.clear()
                self._admit()
        self._close(going, "its memory was needed")

    def _in_the_way(self, needed: LoadPlan) -> list[LoadedModel]:
        """The models to unload so that a plan fits: idle ones first, and of those the longest unused."""
        device = needed.footprint.device
        others = [model for model in self._loaded.values() if model.plan.footprint.device == device]
        others.sort(
            key=lambda model: (
                model.holders > 0,
                model not in self._leaving,
                model.listing.named,
                model.last_used,
            )
        )
        excess = needed.total_bytes + sum(model.plan.total_bytes for model in others) - needed.budget_bytes
        going = []
        while excess > 0 and others:
            going.append(others.pop(0))
            excess -= going[-1].plan.total_bytes
        for model in going[-2::-1]:  # a large one may have made the smaller ones before it needless
            if excess + model.plan.total_bytes <= 0:
                going.remove(model)
                excess += model.plan.total_bytes
        return going

    def _close(self, models: Sequence[LoadedModel], why: str) -> None:
        for model in models:
            self._driver.flush()  # the last of its requests may still be in a pass
            try:
                with self._closing:
                    model.engine.close()
            except BaseException:  # this thread must live on
                log.exception("%s did not close cleanly", model.name)
            log.info("unloaded %s, as %s", model.name, why)


def seconds_left(model: LoadedModel) -> float:
    """The seconds until an idle model is unloaded. One loaded on demand has none once its engine fails."""
    if model.failure and not model.listing.named:
        return 0
    return model.keep_alive - (0 if model.holders else time.monotonic() - model.last_used)
