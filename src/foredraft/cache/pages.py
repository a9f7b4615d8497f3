"""Pages of the KV cache, and the sequences that hold them."""

import hashlib
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

PAGE_SLOTS = 32  # the native attention kernel's block


class Storage(Protocol):
    """The memory of a KV cache, on any device."""

    pages: int
    window: int  # the widest sliding window, or 0 if no layer has one

    def copy_page(self, source: int, destination: int) -> None: ...

    def move_slots(self, sources: NDArray[np.int64], destinations: NDArray[np.int64]) -> None: ...

    def drop_windowed(self, page: int) -> None: ...


@dataclass(eq=False)
class PagedSequence:
    """One text in the KV cache. The slots of its pages hold `tokens`, then the uncommitted rows."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    pending: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # `keys[i]` stands for all that comes before page i
    private: bool = False  # whether nothing of it may be kept
    shift: int = 0  # of its positions, where an image has fewer of them than it has tokens
    image_tokens: int = 0  # up to the end of its last image; they are reused together or not at all
    state: Any = None  # what is kept outside the pages; at `start` it is the index's, and must be copied
    start: int = 0  # how many tokens came from the cache
    resume_points: tuple[int, int] = (0, 0)  # where its prompt parts from a cached one, and where it ends
    trimmed_pages: int = 0  # how many have left its sliding window
    saved_pages: int = 0  # how many are on disk, or queued for it
    # The tokens and salt still to look for on disk, and the recurrent state at `start`, to fall back on.
    to_restore: tuple[Sequence[int], int, Any] | None = None
    opened_ns: int = field(default_factory=time.time_ns)

    @property
    def length(self) -> int:
        return len(self.tokens)


def prefix_key(keys: Sequence[bytes], tokens: Sequence[int], length: int, kind: bytes = b"page") -> bytes:
    """The hash that stands for the first `length` tokens, made from the key of the pages before."""
    index = (length - 1) // PAGE_SLOTS
    last_page = array("q", tokens[index * PAGE_SLOTS : length])
    return hashlib.sha256(keys[index] + kind + last_page.tobytes()).digest()


def page_count(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)
