"""Turns a model's and a draft's names into candidates, and plans for the first of them that works."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from foredraft.backends.backend import Backend, BackendOptions, Loadable
from foredraft.backends.choice import choose_backends, open_backend
from foredraft.cache.cache_dir import CacheDir
from foredraft.checkpoints.checkpoint import Description
from foredraft.errors import BackendRefusal, InputError
from foredraft.loading.candidates import TOO_SMALL, Candidate, Search
from foredraft.loading.downloader import Downloader
from foredraft.loading.draft_kinds import DraftLoader, draft_loader, has_own_mtp
from foredraft.loading.neighbours import Neighbour, stored_neighbours
from foredraft.loading.options import LoadOptions, ModelName
from foredraft.loading.plan import DrafterSize, Footprint, LoadPlan, plan_load


class Placement(NamedTuple):
    """One way to run the target: an open back end, set to one weight format."""

    backend: Backend
    draft_backend: Backend  # the same, unless only PyTorch runs a named draft model
    target: Loadable
    memory: int  # of the back end's device


class Resolver:
    """Holds the back ends and the drafters that are left to try, best first.

    A named back end or draft is a list of one that must work. With "auto", a failure inside `or_next_backend`
    or `or_next_drafter` strikes that candidate off, and `plan` then answers for the next.
    """

    def __init__(
        self,
        model: Description,
        draft: ModelName | None,
        options: LoadOptions,
        cache_dir: CacheDir | None = None,
        preview_among: Callable[[], list[Neighbour]] | None = None,
    ) -> None:
        """With `preview_among`, the local models, a drafter that needs a download is named but not opened."""
        self._model, self._options, self._cache_dir = model, options, cache_dir
        self._auto, self._preview_among = draft == "auto", preview_among
        self.drafter = named = None if draft is None or draft in ("auto", "none") else _named(draft, model)
        self.candidate: Candidate | None = None  # the drafter that "auto" is trying
        self._candidates: Iterator[Candidate] | None = None
        self._passed_over: list[str] = []
        needs_torch = named and not (named.runs_natively or named.stands_alone)
        self._backends = choose_backends(model, options, named.name if named and needs_torch else None)
        self._placements: list[Placement] = []

    def plan(self) -> LoadPlan:
        """The plan for the best back end and drafter that have not failed."""
        while True:
            with self.or_next_backend():
                if not self._placements:
                    self._open_backend()
                return self._plan_auto_draft() if self._auto else self._plan(self.drafter)

    def placement(self, plan: LoadPlan) -> Placement:
        """The open back end and the described target that a plan stands for."""
        return next(p for p in self._placements if self._footprint(p, self.drafter) == plan.footprint)

    @contextmanager
    def or_next_backend(self) -> Iterator[None]:
        """Moves on from the GPU whatever goes wrong there. A fault in the user's input would only recur."""
        try:
            yield
        except Exception as error:
            refused = isinstance(error, BackendRefusal)
            if len(self._backends) == 1 or (isinstance(error, InputError) and not refused):
                raise
            with suppress(Exception):  # a GPU that has failed may fail here too
                self.close()
            del self._backends[0]
            self._placements = []
            if self._auto:  # another back end may run, or have room for, a drafter that was passed over
                self._candidates, self._passed_over, self.drafter = None, [], None
            cause = error if refused else BackendRefusal(_first_line(error))
            instead = "PyTorch" if self._backends[0].name == "torch" else "the CPU"
            warnings.warn(f"{cause}; using {instead}", stacklevel=2)

    @contextmanager
    def or_next_drafter(self) -> Iterator[None]:
        """Moves on from a drafter that "auto" chose, since a file that nobody named may be broken anyhow."""
        try:
            yield
        except Exception as error:
            if not (self.candidate and self._candidates):
                raise
            cause = _first_line(error).removeprefix(f"cannot load {self.candidate.name}: ")
            self._passed_over.append(f"{self.candidate.name} ({cause})")
            self.candidate, self.drafter = next(self._candidates, None), None

    def explanation(self) -> str:
        """The line that tells the user what "auto" drafts with, and why."""
        if self.candidate:
            line = f"Drafting with {self.candidate.name}: {self.candidate.why}"
        else:
            why = "no other drafter can be had" if self._passed_over else TOO_SMALL
            line = f"Drafting with n-grams alone: {why}"
        return line + (f". Passed over {', '.join(self._passed_over)}" if self._passed_over else "")

    def close(self) -> None:
        """Gives back the memory of all that has been loaded on the back end."""
        for placement in self._placements:
            for backend in {placement.backend, placement.draft_backend}:
                backend.close()

    def _open_backend(self) -> None:
        options, apart = self._options, None
        opened = open_backend(self._backends[0], options, self._cache_dir)
        if self.drafter and not self.drafter.runs_natively and opened.name != "torch":
            on_cpu = BackendOptions(device="cpu", threads=options.threads, progress=options.progress)
            apart = open_backend(choose_backends(self._model, on_cpu, self.drafter.name)[0], on_cpu)
        memory = options.device_memory.get(opened.device_name) or opened.memory()
        for backend in opened.variants():
            self._placements.append(
                Placement(backend, apart or backend, backend.describe(self._model), memory)
            )
        if self.drafter:
            self.drafter.check(self._placements[0].target)

    def _plan_auto_draft(self) -> LoadPlan:
        alone = self._plan(None)
        if self._candidates is None:
            downloader = Downloader(self._options.progress, self._options.downloads)
            stored = self._preview_among or stored_neighbours
            private = self._options.private_drafters
            self._candidates = iter(Search(self._model, downloader, alone.spare_bytes, stored, private))
            self.candidate = next(self._candidates, None)
        while self.candidate and (self.candidate.is_local or not self._preview_among):
            with self.or_next_drafter():
                self.drafter = self.drafter or self._open_candidate(self.candidate)
                return self._plan(self.drafter)
        return alone

    def _open_candidate(self, candidate: Candidate) -> DraftLoader:
        """Checks a candidate's config before it fetches the weights, so that none are downloaded in vain."""
        found, (backend, _, target, _) = candidate.open(), self._placements[0]
        drafter = draft_loader(candidate.name, found.description, self._model, candidate.give_up)
        if not drafter.runs_natively and backend.name != "torch":
            raise InputError(f"it does not run on the {backend.name} back end")
        drafter.check(target)
        found.fetch()
        return drafter

    def _plan(self, drafter: DraftLoader | None) -> LoadPlan:
        options, modelfile = self._options, self._model.source.modelfile
        num_ctx = modelfile.parameters.get("num_ctx") if modelfile else 0
        footprints = [self._footprint(placement, drafter) for placement in self._placements]
        return plan_load(
            footprints, options.budget, options.cache_tokens, num_ctx if type(num_ctx) is int else 0
        )

    def _footprint(self, placement: Placement, drafter: DraftLoader | None) -> Footprint:
        backend, target, size = placement.backend, placement.target, None
        per_token = target.bytes_per_token(())
        if drafter:
            captured = target.bytes_per_token(drafter.captures) - per_token
            size = DrafterSize(drafter.name, *drafter.size(placement.draft_backend), captured, self._auto)
        return Footprint(
            model=self._model.name,
            backend=backend.name,
            weights=target.weight_format,
            device=backend.device_name,
            device_memory=placement.memory,
            weight_bytes=target.weight_bytes,
            bytes_per_token=per_token,
            context_length=target.context_length,
            vocab_size=target.vocab_size,
            drafter=size,
        )


def _named(draft: ModelName, model: Description) -> DraftLoader:
    """The drafter that the user has named: "mtp" for the model's own layers, or any model's name."""
    if draft != "mtp":
        return draft_loader((described := Description(draft)).name, described, model)
    if not has_own_mtp(model):
        raise InputError(f"{model.name} holds no MTP layers; train some, or choose another draft")
    return draft_loader("mtp", model, model)


def _first_line(error: Exception) -> str:
    return (str(error) if isinstance(error, InputError) else repr(error)).partition("\n")[0]
