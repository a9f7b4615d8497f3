"""The prefix index: which page holds which tokens after which prefix. No tensors.

Pages form a tree. Each is filed under its parent's key, which is a hash of the salt and of all the tokens
before it. Full pages are shared and never written again; a page that matches in part is copied.

A page is pinned while a live sequence lists it. That is worked out when a sequence comes or goes, and never
counted, so an interrupt at any point cannot leak a page.
"""

import hashlib
import math
import time
import weakref
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

from foredraft.cache.cache_dir import CacheDir
from foredraft.cache.disk import DiskTier, PageBytes
from foredraft.cache.pages import PAGE_SLOTS, PagedSequence, Storage, page_count, prefix_key
from foredraft.cache.recurrent import RecurrentStates
from foredraft.cache.windows import Windows
from foredraft.decoding.protocols import common_prefix

_MOST_CREDIT = 1024  # tokens; without a cap, the states of a long chat that has ended would never go


class Entry(NamedTuple):
    """One cached page: its tokens, and the key of the prefix that comes before them."""

    parent: bytes  # these two come first, so that siblings sort together and by their tokens
    tokens: tuple[int, ...]
    page: int
    key: bytes
    image_tokens: int
    shift: int


class Match(NamedTuple):
    """What the cache holds of the start of a text."""

    entries: list[Entry]  # the pages of the longest cached prefix
    fork: int  # that prefix's length
    length: int  # how much of it can be used, since its window and any state must be there too
    state: Any


class PrefixIndex:
    """Hands out a KV cache's pages, and finds those that already hold the start of a text.

    Only sequences with the same salt share pages. A negative salt makes a sequence private.
    """

    disk: DiskTier | None = None
    max_snapshots = 0  # if not 0, the model has a recurrent state, and resumes only where one was saved
    max_states = math.inf  # live and saved together

    def __init__(self, storage: Storage) -> None:
        self.storage, self.pages, self.windows = storage, storage.pages, Windows(storage)
        self.live: weakref.WeakSet[PagedSequence] = weakref.WeakSet()
        self.entries: OrderedDict[int, Entry] = OrderedDict()  # by page, least recently used first
        self.snapshots: dict[tuple[int, bytes], tuple[int, Any]] = {}  # length and key: priority and state
        self._tree: list[Entry] = []  # sorted
        self._pinned, self._free = set[int](), list[int]()
        self._surveyed: int | None = None  # how many sequences were live, while those two are up to date
        self._least_priority = 0

    def persist(self, store: CacheDir, identity: bytes, recurrent: RecurrentStates | None) -> None:
        """Adds the disk tier. The storage must offer `PageBytes`."""
        storage = cast(PageBytes, self.storage)
        self.disk = DiskTier(store, identity, storage, self.windows.resident_pages, recurrent)

    def match(self, tokens: Sequence[int], salt: int) -> Match:
        """Finds the longest prefix of these tokens that is in memory, and changes nothing."""
        keys, entries, fork = [self._root_key(salt)], list[Entry](), 0
        while fork == len(entries) * PAGE_SLOTS:
            shared, entry = self._closest(keys[-1], tuple(tokens[fork : fork + PAGE_SLOTS]))
            if not entry:
                break
            entries.append(entry)
            keys.append(entry.key)
            fork += shared
        saved = {
            length: state
            for (length, key), (_, state) in self.snapshots.items()
            if length <= fork and key == prefix_key(keys, tokens, length, b"state")
        }
        pages = [entry.page for entry in entries]
        length = self.windows.usable(pages, max(saved, default=0) if self.max_snapshots else fork)
        if length and (length < entries[0].image_tokens or (self.max_snapshots and length not in saved)):
            length = 0
        return Match(entries, fork, length, saved.get(length))

    def has_room(self, match: Match, slots: int, without: Collection[PagedSequence] = ()) -> bool:
        """Whether a sequence that starts from `match` could hold `slots`, once those others have gone."""
        pinned = _pages_of(set(self.live).difference(without)) if without else self._survey()
        shared = sum(entry.page in pinned for entry in match.entries[: match.length // PAGE_SLOTS])
        has_state = len(self.live) - len(without) < self.max_states
        return has_state and page_count(slots) - shared <= self.pages - len(pinned)

    def acquire(self, tokens: Sequence[int], salt: int) -> PagedSequence:
        """A live sequence that holds the longest usable prefix of `tokens` in memory. See `restore`."""
        sequence = self._pin(tokens, salt)
        if self.disk and not sequence.private:
            sequence.to_restore = tokens, salt, sequence.state
        self.save_state(sequence, sequence.length, sequence.state)  # which counts as a use of it
        self.make_room_for_states(0)
        return sequence

    def restore(self, sequence: PagedSequence, deadline: float) -> bool:
        """Extends a new sequence with what the disk has of its tokens, and says whether that is finished.

        It reads at least one page, and stops after the `deadline`. Until it has returned True, the sequence
        may only be reserved for, restored further, or released.
        """
        if not (self.disk and sequence.to_restore):
            return True
        tokens, salt, start_state = sequence.to_restore
        if self.reserve(sequence, len(tokens)):
            while self.disk.load_page(sequence, tokens):
                sequence.state = None  # it belongs to a shorter prefix
                self.commit(sequence, save=False)  # or the disk might evict the pages still to be loaded
                if time.perf_counter() > deadline:
                    return False
            length, state = self.disk.load_state(sequence, tokens)
            if state or sequence.length > sequence.start:  # what was loaded is now matched like anything else
                sequence.state = None
                self.release(sequence)
                self.save_state(sequence, sequence.start, start_state)  # it may have been evicted since
                self.save_state(sequence, length, state)
                vars(sequence).update(vars(matched := self.acquire(tokens, salt)))
                self.live.add(sequence)  # in place of `matched`, since its caller holds this one
                self.live.discard(matched)
        sequence.to_restore = None
        return True

    def reserve(self, sequence: PagedSequence, slots: int) -> bool:
        """Gives a sequence pages for so many slots, or returns False. It evicts no more than it needs."""
        if slots <= len(sequence.pages) * PAGE_SLOTS:
            return True
        missing = page_count(slots) - len(sequence.pages)
        if missing > self.pages - len(self._survey()):
            return False
        for _ in range(missing):
            page = self._free.pop() if self._free else self._least_recently_used()
            self._pinned.add(page)
            self._remove(page)
            self.windows.resident_pages.add(page)
            sequence.pages.append(page)
        return True

    def commit(self, sequence: PagedSequence, save: bool = True) -> None:
        """Lets others find the sequence's new tokens."""
        for index in range(len(sequence.keys) - 1, page_count(sequence.length)):
            if len((entry := self._file(sequence, index)).tokens) == PAGE_SLOTS:
                sequence.keys.append(entry.key)
        if self.disk and save:
            self.disk.save_pages(sequence)
        self.windows.trim(sequence, self.live, self._forks)

    def save_state(self, sequence: PagedSequence, length: int, state: Any) -> None:
        """Keeps the state that a sequence had after `length` tokens. Nobody may write to it again."""
        if state is not None and length and not sequence.private:
            place = length, prefix_key(sequence.keys, sequence.tokens, length, b"state")
            self.snapshots.pop(place, None)
            if self.make_room_for_states(1):
                self.snapshots[place] = self._least_priority + min(length, _MOST_CREDIT), state
            if self.disk:
                self.disk.save_state(sequence, length, state)

    def make_room_for_states(self, count: int) -> bool:
        """Evicts saved states until `count` more fit, and says whether they do.

        The policy is GreedyDual: the least recently used goes first, with credit for the tokens it spares.
        All states take the same memory, so a run of tiny requests would otherwise push out a long prefix's.
        """
        most = min(self.max_snapshots, self.max_states - len(self.live)) - count
        while len(self.snapshots) > max(most, 0):
            self._least_priority, _ = self.snapshots.pop(
                min(self.snapshots, key=lambda at: self.snapshots[at][0])
            )
        return most >= 0

    def release(self, sequence: PagedSequence) -> None:
        """Ends a sequence, and leaves its pages to the cache. Its last page will be evicted first."""
        if sequence not in self.live:  # an interrupt ended its `restore`
            return
        self.commit(sequence)
        if sequence.private:
            for page in set(sequence.pages) - _pages_of(set(self.live) - {sequence}):
                self._remove(page)
        for index in reversed(range(0 if sequence.private else page_count(sequence.length))):
            if sequence.pages[index] in self.entries:
                self.entries.move_to_end(sequence.pages[index])
            else:  # it was a twin of another page, which may have gone since
                self._file(sequence, index)
        self._surveyed = None
        self.live.discard(sequence)
        if not sequence.pending:  # or the state may be ahead of the tokens
            self.save_state(sequence, sequence.length, sequence.state)
        sequence.state = None

    def clear(self) -> None:
        """Forgets all that no live sequence holds."""
        for page in self.entries.keys() - self._survey():
            self._remove(page)
        self.snapshots.clear()
        self._survey()

    def page_counts(self) -> dict[str, int]:
        in_use = len(self._survey())
        return {"in_use": in_use, "cached": self.pages - in_use - len(self._free), "free": len(self._free)}

    def _root_key(self, salt: int) -> bytes:
        return hashlib.sha256(b"%b%d" % (self.disk.identity if self.disk else b"", salt)).digest()

    def _closest(self, parent: bytes, tokens: tuple[int, ...]) -> tuple[int, Entry | None]:
        """Finds the parent's child page that starts with the most of these tokens, and how many that is."""
        at = bisect_left(self._tree, (parent, tokens))
        if at < len(self._tree) and self._tree[at][:2] == (parent, tokens):
            return len(tokens), self._tree[at]
        nearest = (entry for entry in self._tree[max(at - 1, 0) : at + 1] if entry.parent == parent)
        resident = self.windows.resident_pages
        ranked = [(common_prefix(entry.tokens, tokens), entry.page in resident, entry) for entry in nearest]
        shared, _, entry = max(ranked, default=(0, False, None))
        return shared, entry if shared else None

    def _forks(self, parent: bytes) -> bool:
        """Whether the key has a second child."""
        second = bisect_left(self._tree, (parent,)) + 1
        return second < len(self._tree) and self._tree[second].parent == parent

    def _pin(self, tokens: Sequence[int], salt: int) -> PagedSequence:
        entries, fork, length, state = self.match(tokens, salt)
        sequence = PagedSequence(
            private=salt < 0, state=state, start=length, resume_points=(fork, len(tokens))
        )
        shared = entries[: length // PAGE_SLOTS]
        sequence.pages = [entry.page for entry in shared]
        sequence.keys = [self._root_key(salt), *(entry.key for entry in shared)]
        self._surveyed = None
        self.live.add(sequence)
        if length % PAGE_SLOTS:
            self.entries.move_to_end(source := entries[len(shared)].page)  # so that its copy spares it
            if not self.reserve(sequence, length):
                self.live.discard(sequence)
                return self._pin(tokens[: len(shared) * PAGE_SLOTS], salt)
            self.storage.copy_page(source, sequence.pages[-1])
        if length:
            sequence.tokens = list(tokens[:length])
            sequence.image_tokens, sequence.shift = entries[0].image_tokens, entries[0].shift
        return sequence

    def _file(self, sequence: PagedSequence, index: int) -> Entry:
        """Describes one of the sequence's pages, and indexes it unless a sibling already serves as well."""
        start, page, resident = index * PAGE_SLOTS, sequence.pages[index], self.windows.resident_pages
        tokens = tuple(sequence.tokens[start : start + PAGE_SLOTS])
        key = prefix_key(sequence.keys, sequence.tokens, start + len(tokens))
        entry = Entry(sequence.keys[index], tokens, page, key, sequence.image_tokens, sequence.shift)
        shared, sibling = self._closest(entry.parent, tokens)
        if sibling and shared == len(tokens) and (sibling.page in resident or page not in resident):
            self.entries.move_to_end(sibling.page)
            return entry
        self._remove(page)  # it may be there with fewer tokens
        if sibling and shared == len(sibling.tokens):
            self._remove(sibling.page)
        self.entries[page] = entry
        insort(self._tree, entry)
        return entry

    def _remove(self, page: int) -> None:
        if entry := self.entries.get(page):
            self._surveyed = self._surveyed if page in self._pinned else None
            at = bisect_left(self._tree, entry)
            if self._tree[at : at + 1] == [entry]:  # an interrupt may have come between the two tables
                del self._tree[at]
            del self.entries[page]

    def _least_recently_used(self) -> int:
        """The unpinned page to evict next. It ends a prefix, since a release puts children first."""
        for _ in range(len(self.entries)):
            if (page := next(iter(self.entries))) not in self._pinned:
                return page
            self.entries.move_to_end(page)  # its place is settled when it is released
        raise AssertionError("a page has leaked")

    def _survey(self) -> set[int]:
        """Returns the pinned pages, and lists the free ones again if any sequence has come or gone."""
        if self._surveyed != (count := len(self.live)):
            self._pinned = _pages_of(self.live)
            # The lowest go first: memory that was never written stays with the system.
            self._free = sorted(set(range(self.pages)).difference(self._pinned, self.entries), reverse=True)
            self.windows.drop(self._free)
            self._surveyed = count
        return self._pinned


def _pages_of(sequences: Collection[PagedSequence]) -> set[int]:
    return set[int]().union(*(sequence.pages for sequence in sequences))
