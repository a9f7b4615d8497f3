"""Follows a `LoadPlan`: loads the target and its drafter, and gathers what an engine is made of."""

import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from foredraft.backends.backend import Loadable
from foredraft.backends.hardware import cpu_name
from foredraft.cache.cache_dir import CacheDir, check_size, open_cache_dir
from foredraft.checkpoints.checkpoint import Checkpoint, Description
from foredraft.decoding.drafter import Drafter
from foredraft.decoding.planning.costs import PassCosts
from foredraft.decoding.protocols import ImageReader, Target
from foredraft.drafters.corpus import CorpusDrafter
from foredraft.drafters.history import HistoryDrafter
from foredraft.drafters.history_file import HistoryFile
from foredraft.errors import InputError
from foredraft.loading.candidates import is_general
from foredraft.loading.options import LoadOptions, ModelName
from foredraft.loading.plan import LoadPlan
from foredraft.loading.resolve import Placement, Resolver
from foredraft.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Setup:
    """What an engine runs, and on what."""

    model: str
    draft: str | None
    backend: str
    weights: str
    device: str
    isa: str
    threads: int
    cpu: str = field(default_factory=cpu_name)


@dataclass(frozen=True)
class EngineParts:
    """The loaded models and drafters that an `Engine` is made of."""

    checkpoint: Checkpoint
    target: Target[Any]
    drafters: Sequence[Drafter]
    setup: Setup
    costs: PassCosts  # of the target's passes
    image_reader: ImageReader | None = None
    survives_fork: bool = False
    resources: ExitStack = field(default_factory=ExitStack)  # all that closing the engine gives back
    model_context_length: int = 0  # the model's own limit, if known; the KV cache may set a lower one
    has_general_drafter: bool = False  # as a stranger to the target, which distilling would improve


def assemble(
    model: ModelName, draft: ModelName | Drafter | None, options: LoadOptions, captures: Sequence[int] = ()
) -> EngineParts:
    """Loads a model and its drafter. `captures` are the states that the target keeps, if no head says."""
    with ModelLoader(model, draft, options, captures) as loader:
        while not (parts := loader.build(loader.plan())):
            pass
        return parts


class ModelLoader:
    """One load, in steps, so that a server can make room between `plan` and `build`.

    Leaving its `with` block gives back whatever no successful `build` has handed on.
    """

    def __init__(
        self,
        model: ModelName,
        draft: ModelName | Drafter | None,
        options: LoadOptions,
        captures: Sequence[int] = (),
    ) -> None:
        if not (draft is None or isinstance(draft, str | os.PathLike | Drafter)):
            raise InputError(f"draft must be a hub id, a folder or a Drafter with a name, not {draft!r}")
        limit, folder = check_size(options.cache_dir_gb), open_cache_dir(options.cache_dir)
        self._draft, self._options, self._captures = draft, options, captures
        self.checkpoint = Checkpoint(Description(model), options.chat_template)
        self._lookups = _lookups(self.checkpoint.tokenizer, options, folder)
        cache_dir = CacheDir(folder, limit) if folder else None
        name = None if isinstance(draft, Drafter) else draft
        self._resolver = Resolver(self.checkpoint.description, name, options, cache_dir)
        self._resources = ExitStack()
        self._resources.callback(self.checkpoint.description.source.close)
        self._backends = self._resources.enter_context(ExitStack())  # closed once cache_dir has been written
        if cache_dir:
            self._resources.callback(cache_dir.close)
        self._loaded: tuple[Loadable, Sequence[int], Target[Any]] | None = None  # with its captures

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        with self._resources:
            if failure:
                self._resolver.close()

    def plan(self) -> LoadPlan:
        return self._resolver.plan()

    def build(self, plan: LoadPlan) -> EngineParts | None:
        """Loads what the plan says. None means that the plan did not hold, and `plan` now has another."""
        resolver = self._resolver
        with resolver.or_next_backend():
            placement, drafter = resolver.placement(plan), resolver.drafter
            ends = placement.target.ends()  # fetches the weights
            if drafter:
                with resolver.or_next_drafter():
                    drafter.open(placement.draft_backend, ends)
            if resolver.plan() != plan:  # the drafter failed, or transformers' model has shown its true size
                return None
            target = self._load_target(placement, plan, drafter.captures if drafter else self._captures)
            drafters = [self._draft] if isinstance(self._draft, Drafter) else []
            if drafter:
                with resolver.or_next_drafter():
                    drafters = drafter.load(
                        placement.backend, target, self.checkpoint, plan.draft_cache_tokens
                    )
                if not drafters:
                    return None
            return self._parts(placement, target, drafters, drafter.name if drafter else None)
        return None

    def _load_target(self, placement: Placement, plan: LoadPlan, captures: Sequence[int]) -> Target[Any]:
        """A target that was loaded for a drafter that then failed is kept, unless it lacks these states."""
        if self._loaded and self._loaded[0] is placement.target:
            if not captures or captures == self._loaded[1]:
                return self._loaded[2]
            self._resolver.close()
        target = placement.target.load(plan.cache_tokens, captures)
        self._loaded = placement.target, captures, target
        return target

    def _parts(
        self, placement: Placement, target: Target[Any], drafters: list[Drafter], draft: str | None
    ) -> EngineParts:
        backend, draft_backend, model, _ = placement
        costs, image_reader = PassCosts.measure(target), model.image_reader()
        if backend.narrowed and model.weight_format == "q8":
            name = self.checkpoint.name
            warnings.warn(f"in bf16, {name} leaves the GPU too little room, so it runs at q8", stacklevel=2)
        if self._draft == "auto":
            self._options.progress(self._resolver.explanation())
        for used in {backend, draft_backend}:
            self._backends.callback(used.close)
        draft = self._draft.name if isinstance(self._draft, Drafter) else draft
        loader = self._resolver.drafter
        where = backend.name, model.weight_format, backend.device_name, backend.isa, backend.threads
        return EngineParts(
            self.checkpoint,
            target,
            [*self._lookups, *drafters],
            Setup(self.checkpoint.name, draft, *where),
            costs,
            image_reader,
            survives_fork=backend.name == draft_backend.name == "native",
            resources=self._resources.pop_all(),
            model_context_length=model.context_length,
            has_general_drafter=bool(loader and loader.stands_alone and is_general(loader.description)),
        )


def _lookups(tokenizer: Tokenizer, options: LoadOptions, cache_dir: Path | None) -> list[Drafter]:
    """The drafters that copy from earlier replies and from the user's corpus."""
    lookups: list[Drafter] = []
    if options.history:
        lookups.append(HistoryDrafter(HistoryFile(cache_dir, tokenizer.encode) if cache_dir else None))
    if options.corpus not in (None, [], ()):
        from foredraft.drafters.corpus_files import read_corpus  # pathspec is slow to import

        options.progress("Indexing the corpus")
        lookups.append(CorpusDrafter(read_corpus(options.corpus), tokenizer.encode))
    return lookups
