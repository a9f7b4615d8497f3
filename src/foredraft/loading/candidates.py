"""The drafters that `auto` may take for a model, best first."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from foredraft.checkpoints import ollama
from foredraft.checkpoints.checkpoint import Description
from foredraft.checkpoints.gguf_files import heads_for
from foredraft.checkpoints.hub import DESCRIPTION_FILES, cached_snapshots, files_in, has_weights, weight_files
from foredraft.checkpoints.inventory import models_beside
from foredraft.errors import InputError
from foredraft.loading import distilled
from foredraft.loading.downloader import Downloader, require_quick
from foredraft.loading.draft_kinds import has_own_mtp
from foredraft.loading.known_heads import REVISIONS, has_proved_poor, heads_for_model, record_poor
from foredraft.loading.neighbours import Neighbour, size, stored_neighbours, weights_read
from foredraft.loading.plan import require_spare
from foredraft.models.family import KnownSibling

GENERAL_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GENERAL_SHAPE = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "num_hidden_layers": 30}
_SIBLINGS_WITHOUT_FAMILY = {
    "gpt2": [KnownSibling((50257,), 1280, "distilbert/distilgpt2", "distilbert/distilgpt2")]
}

# A model's size is the number of weights that it reads for a token.
LEAST_FOR_SIBLING = 250e6  # a smaller target's pass is too quick for any draft model
LEAST_FOR_GENERAL = 950e6  # seven times the general drafter
# How many times a sibling's size the target is.
_USABLE_RATIOS = 2.5, 150
_GOOD_RATIO = 5  # a larger sibling costs so much that it is the last resort
_BEST_RATIO = 15
# Reading a GGUF header is slow, so a file with more bytes than this for each of those weights is left shut.
_MOST_FILE_BYTES = 0.45
_PADDING = 1024  # by which the vocabulary sizes of models with one tokenizer may differ

TOO_SMALL = "it has no head or sibling, and is too small for the general drafter"
_SIBLING = "a small model with the same tokenizer"
_DISTILLED = "a small model that has learnt how this one writes"
_GENERAL = "the general drafter, for want of a head or a small sibling"


class Found(NamedTuple):
    """A drafter whose config can be checked. `fetch` then gets any weights that are still missing."""

    description: Description
    fetch: Callable[[], object] = lambda: None


class Candidate(NamedTuple):
    """A drafter that `auto` may take, with the reason that users see and a function that opens it."""

    name: str
    why: str
    open: Callable[[], Found]
    is_local: bool = True
    give_up: Callable[[], None] | None = None  # makes later loads pass it over, once it has guessed poorly


class Search:
    """Lists the candidates for one target, best first."""

    def __init__(
        self,
        main: Description,
        downloader: Downloader,
        spare_bytes: int = sys.maxsize,
        stored: Callable[[], list[Neighbour]] = stored_neighbours,
        private_drafters: bool = True,
    ) -> None:
        """Weights of more than `spare_bytes` are not downloaded. `stored` lists the local models."""
        self._main, self._downloader, self._stored = main, downloader, stored
        self._spare_bytes, self._private_drafters = spare_bytes, private_drafters

    def __iter__(self) -> Iterator[Candidate]:
        """Yields the candidates. Each kind is looked for only once those before it have been passed over."""
        seen = set()
        heads = self._own_mtp, self._ollamas_draft, self._heads_beside, self._known_heads
        for kind in (*heads, self._distilled, self._models):
            with suppress(Exception):  # such as a folder that cannot be listed, or a hub out of reach
                for candidate in kind():
                    if candidate.name not in seen:
                        seen.add(candidate.name)
                        yield candidate

    @cached_property
    def _size(self) -> float:
        return weights_read(self._main)

    def _own_mtp(self) -> Iterator[Candidate]:
        if has_own_mtp(self._main):
            yield Candidate("mtp", "the model's own MTP layers", lambda: Found(self._main))

    def _ollamas_draft(self) -> Iterator[Candidate]:
        if modelfile := self._main.source.modelfile:
            for blob in ollama.read_manifest(ollama.manifests()[modelfile.name]).layers.get("draft", ())[:1]:
                yield Candidate(f"{modelfile.name}'s DRAFT", "its Modelfile names it", partial(_open, blob))

    def _heads_beside(self) -> Iterator[Candidate]:
        source = self._main.source
        if not source.gguf_paths or source.modelfile:
            return
        folder, model_file = source.snapshot or source.folder, source.gguf_paths[0].name
        here = files_in(folder) if source.snapshot else [path.name for path in folder.iterdir()]
        local = heads_for(model_file, here)
        for path in (folder / file for files in local.values() for file in files):
            yield Candidate(str(path), "a head beside the model's file", partial(_open, path))
        if source.repo:
            listed = self._downloader.files(source.repo, folder.name)
            for kind, (file, *_) in heads_for(model_file, listed).items():
                if kind not in local:  # it was passed over, and would be at another precision too
                    fetch = partial(self._fetch_file, source.repo, folder.name, file, listed[file])
                    yield Candidate(f"{source.repo}:{file}", "a head in the model's repository", fetch, False)

    def _known_heads(self) -> Iterator[Candidate]:
        for head in heads_for_model(self._main):
            candidate = self._from_hub(head.name, f"a head published for {head.model}")
            if has_proved_poor(head, self._main):
                yield candidate._replace(open=_refuse_poor, is_local=True)
            else:
                yield candidate._replace(give_up=partial(record_poor, head, self._main))

    def _distilled(self) -> Iterator[Candidate]:
        if not distilled.store_folder().exists():  # so that no weights are read for nothing
            return
        for folder in distilled.folders_for(self._main):
            if has_weights(folder):
                if distilled.is_private(folder) and not self._private_drafters:
                    yield Candidate(str(folder), _DISTILLED, _refuse_private)
                else:
                    yield Candidate(str(folder), _DISTILLED, partial(_open_distilled, folder))

    def _models(self) -> Iterator[Candidate]:
        if self._size < LEAST_FOR_SIBLING:
            return
        others = [*map(Neighbour, models_beside(self._main.source)), *self._stored()]
        others = [
            n for n in others if Path(n.model.place).is_dir() or n.model.size < _MOST_FILE_BYTES * self._size
        ]
        # One that was saved elsewhere has learnt another model, or a user's text, for all that is known here.
        others = [n for n in others if not distilled.is_distilled(Path(n.model.place))]
        siblings = self._siblings_among(others)
        yield from self._local_siblings(other for ratio, other in siblings if ratio >= _GOOD_RATIO)
        if name := self._known_sibling():
            known = self._from_hub(name, _SIBLING)
            yield known._replace(open=lambda: self._as_sibling(known.open()))
        if self._size >= LEAST_FOR_GENERAL:
            yield from (_local(other, _GENERAL) for other in others if is_general(other.description))
            yield self._from_hub(GENERAL_DRAFTER, _GENERAL)
        yield from self._local_siblings(other for ratio, other in siblings if ratio < _GOOD_RATIO)

    def _local_siblings(self, others: Iterable[Neighbour]) -> Iterator[Candidate]:
        for other in others:
            try:
                self._as_sibling((candidate := _local(other, _SIBLING)).open())
            except Exception:  # it has another tokenizer, or a damaged one
                continue
            yield candidate

    def _siblings_among(self, others: list[Neighbour]) -> list[tuple[float, Neighbour]]:
        """The neighbours that could draft, with how many times larger the target is, best first.

        Those that are tuned as the target is, for chat or not, come first.
        """
        ranked = []
        for other in others:
            if not (described := other.description):
                continue
            if abs(size(described, "vocabulary") - size(self._main, "vocabulary")) <= _PADDING:
                ratio = self._size / max(weights_read(described), 1)
                if _USABLE_RATIOS[0] <= ratio <= _USABLE_RATIOS[1]:
                    unlike = described.has_chat_template != self._main.has_chat_template
                    ranked.append(((unlike, abs(math.log(ratio / _BEST_RATIO))), ratio, other))
        return [(ratio, other) for _, ratio, other in sorted(ranked, key=lambda entry: entry[0])]

    def _known_sibling(self) -> str | None:
        main, kind = self._main, str(self._main.config.get("model_type"))
        for sibling in main.family.siblings if main.family else _SIBLINGS_WITHOUT_FAMILY.get(kind, ()):
            if size(main, "vocabulary") in sibling.vocab_sizes and size(main, "width") >= sibling.least_width:
                return sibling.for_chat if main.has_chat_template else sibling.for_text
        return None

    def _as_sibling(self, found: Found) -> Found:
        other = found.description
        if difference := self._main.tokenizer.first_difference(other.tokenizer):
            raise InputError(f"{other.name} has another tokenizer than {self._main.name} ({difference})")
        return found

    def _from_hub(self, repo: str, why: str) -> Candidate:
        pinned = cached_snapshots(repo, REVISIONS.get(repo))
        if snapshot := next(filter(has_weights, pinned + cached_snapshots(repo, None)), None):
            return Candidate(repo, why, partial(_open, snapshot))
        return Candidate(repo, why, partial(self._fetch_description, repo), is_local=False)

    def _fetch_file(self, repo: str, revision: str, file: str, length: int | None) -> Found:
        hub = self._downloader
        require_spare(length := hub.total_bytes(repo, revision, {file: length}), self._spare_bytes)
        require_quick(length, f"{repo}@{revision}:{file}")
        hub.announce(f"{repo}'s {file}", length)
        return _open(hub.fetch(repo, revision, [file]) / file)

    def _fetch_description(self, repo: str) -> Found:
        """Fetches all but the weights. The config comes first, to see if the repository is gated."""
        hub, revision = self._downloader, REVISIONS.get(repo)
        listed = hub.files(repo, revision)
        weights = {file: listed[file] for file in listed if re.fullmatch(r"model[^/]*\.safetensors", file)}
        if not weights:
            raise InputError("it has no safetensors")
        total = hub.total_bytes(repo, revision, weights)
        require_spare(total // 2, self._spare_bytes)  # bf16 takes at least half of its size once loaded
        require_quick(total, f"{repo}@{revision}" if revision else repo)
        folder = hub.fetch(repo, revision, ["config.json"])
        announce = cache(partial(hub.announce, repo, total))

        def fetch(files: Sequence[str]) -> None:
            if missing := [file for file in files if file in listed and not (folder / file).exists()]:
                announce()
                hub.fetch(repo, folder.name, missing)

        fetch(DESCRIPTION_FILES)
        return Found(Description(folder), lambda: fetch(weight_files(folder)))


def _refuse_poor() -> Found:
    raise InputError("it guessed poorly for this model; name it with --draft to use it anyway")


def _refuse_private() -> Found:
    raise InputError("it has learnt from private text; name it with --draft to share it between clients")


def _open_distilled(folder: Path) -> Found:
    return Found(distilled.open_distilled(folder))


def _local(other: Neighbour, why: str) -> Candidate:
    assert other.description
    return Candidate(other.model.name, why, partial(Found, other.description))


def is_general(model: Description | None) -> bool:
    """Whether a model is the general drafter as it was published, in any format and under any name."""
    if not (model and model.config.items() >= _GENERAL_SHAPE.items() and model.has_chat_template):
        return False
    return not distilled.is_distilled(model.source.folder)


def _open(place: Path) -> Found:
    return Found(Description(place))
