"""Which pages still hold the keys and values of windowed layers. The rest of that memory is given back."""

from collections.abc import Callable, Collection, Iterable, Sequence

from foredraft.cache.pages import PAGE_SLOTS, PagedSequence, Storage, page_count

REWIND = 512  # tokens kept behind a window, since the next prompt often differs a little before the end


class Windows:
    def __init__(self, storage: Storage) -> None:
        self._window, self._drop = storage.window, storage.drop_windowed
        self.resident_pages: set[int] = set()

    def usable(self, pages: Sequence[int], length: int) -> int:
        """The longest prefix, up to `length`, whose sliding window is still in memory."""
        for index in reversed(range(page_count(length) if self._window else 0)):
            if (index + 1) * PAGE_SLOTS > length - self._window and pages[index] not in self.resident_pages:
                length = index * PAGE_SLOTS
        return length

    def trim(
        self, sequence: PagedSequence, live: Collection[PagedSequence], forks: Callable[[bytes], bool]
    ) -> None:
        """Frees the windowed layers of pages behind a sequence's window, unless cached texts part there."""
        reach = page_count(self._window + REWIND) + 1
        behind = range(sequence.trimmed_pages, self._before(sequence.length).start if self._window else 0)
        for index in (index for index in behind if sequence.pages[index] in self.resident_pages):
            holders = [one for one in live if one.pages[index : index + 1] == [sequence.pages[index]]]
            needed = any(index in self._before(at) for one in holders for at in _ways_on(one))
            if not needed and not any(map(forks, sequence.keys[index : index + reach])):
                self.drop([sequence.pages[index]])
        sequence.trimmed_pages = behind.stop

    def drop(self, pages: Iterable[int]) -> None:
        for page in self.resident_pages.intersection(pages if self._window else ()):
            self.resident_pages.remove(page)
            self._drop(page)

    def _before(self, length: int) -> range:
        """Which of a sequence's pages are kept so that it can go on from this length."""
        return range(max(length - self._window - REWIND, 0) // PAGE_SLOTS, page_count(length))


def _ways_on(sequence: PagedSequence) -> list[int]:
    """The lengths from which a sequence, or a later one with its text, may go on."""
    # If the disk has more pages but no recurrent state for them, a restore goes back to where it began.
    return [sequence.length, *sequence.resume_points, *([sequence.start] if sequence.to_restore else [])]
