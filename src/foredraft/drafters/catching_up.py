"""The base of the drafters whose model has a KV cache of its own, which must keep up with each request."""

import time
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from foredraft.decoding.drafter import Drafter
from foredraft.decoding.planning.costs import PassCosts
from foredraft.decoding.protocols import Model
from foredraft.decoding.request import Request
from foredraft.drafters.shortlist import Shortlist

BACKLOG_ROWS = 6  # uncached tokens that may join a request's first draft pass of a round
PREFILL_ROWS = 128  # the most that a drafter prefills for a request in a round, so that no stream stalls
_RESTORE_SECONDS = 0.02  # and for how long it reads a request's prefix from cache_dir


@dataclass
class DraftState:
    """One request's sequence in a drafter's cache."""

    sequence: Any
    skipped: int = 0  # how many of the request's tokens the sequence leaves out
    prefilled_at: int = 0  # the request's length at the last prefill, which tells one round from the next

    @property
    def cached(self) -> int:
        """How far into the request's tokens the sequence has come."""
        return int(self.skipped + self.sequence.length)


AnyDraft = TypeVar("AnyDraft", bound=DraftState)


class CatchingUpDrafter(Drafter, Generic[AnyDraft]):
    """Keeps a `DraftState` for each request, and prefills some of its text each round until it can guess."""

    _most_behind = BACKLOG_ROWS  # uncached tokens with which it can guess
    _spare_rows = 0  # that its first pass of a round needs beyond those tokens

    def __init__(self, model: Model[Any], costs: PassCosts, shortlist: Shortlist | None) -> None:
        self.model, self.costs, self._shortlist = model, costs, shortlist or Shortlist()
        self._drafts: dict[Request, AnyDraft] = {}

    def forget_costs(self, most_seconds: float) -> None:
        self.costs.restart(min(most_seconds, self.costs.one_row_at_load))

    def release(self, request: Request) -> None:
        if draft := self._drafts.pop(request, None):
            self.model.release(draft.sequence)

    def clear_cache(self) -> None:
        self.model.clear_cache()

    def _catch_up(self, request: Request) -> AnyDraft | None:
        """Prefills this round's piece. Returns None if the model is still behind, or its cache is full."""
        if not (draft := self._drafts.get(request)) or self._is_outgrown(request, draft):
            self.release(request)
            draft = self._drafts[request] = self._open(request)
        if not self.model.restore(draft.sequence, time.perf_counter() + _RESTORE_SECONDS):
            return None
        behind = self._behind(request, draft)
        if not self.model.reserve(draft.sequence, draft.sequence.length + behind + self._spare_rows):
            return None
        if behind > self._most_behind and draft.prefilled_at != len(request.tokens):
            self._prefill(request, draft, min(behind, PREFILL_ROWS))
            draft.prefilled_at = len(request.tokens)
        return draft if self._behind(request, draft) <= self._most_behind else None

    def _behind(self, request: Request, draft: AnyDraft) -> int:
        """How many tokens before the tree's root the model has yet to read."""
        return len(request.tokens) - 1 - draft.cached

    def _is_outgrown(self, request: Request, draft: AnyDraft) -> bool:
        """Whether the text has become too long for the sequence, which must then start again further on."""
        return False

    @abstractmethod
    def _open(self, request: Request) -> AnyDraft:
        """A new sequence, which starts with whatever the model's prefix cache has of the text."""

    @abstractmethod
    def _prefill(self, request: Request, draft: AnyDraft, most: int) -> None:
        """Commits up to so many more tokens to the sequence."""
