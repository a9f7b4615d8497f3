"""A `Batch` as the one array of integers that a pass sends to the GPU. kernels/layout.py names its parts.

Attention comes in tasks, each of a few neighbouring rows of one sequence: its first row, its last, and where
its visits start and end. A visit is some of those rows and a range of tiles in which they have the same keys:
its first row, its last, its first tile and its end tile.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from foredraft.backends.batch import COLUMNS, SEQUENCE, Batch
from foredraft.backends.cuda.gpu import Gpu
from foredraft.backends.cuda.kernels import layout
from foredraft.cache.paged import PAGE_SLOTS
from foredraft.cache.recurrent import Plan as DeltaPlan
from foredraft.decoding.protocols import MAX_PASS_ROWS

_HEADER, _FIELDS, _TOKEN, _ROPE = (x.value for x in (layout.HEADER, layout.FIELDS, layout.TOKEN, layout.ROPE))
_MOST_SEQUENCES = 64  # that may each list every page, as when they share a prefix
_ROOM = 1 << 20  # for the rest; 512 rows with branches of 256 take an eighth of it


class Plan:
    """Without `pages`, it only ever holds tokens."""

    def __init__(self, gpu: Gpu, pages: int = 0, tile: int = 1, task_rows: int = 1) -> None:
        self._tile, self._task_rows = tile, task_rows
        size = _ROOM + _MOST_SEQUENCES * pages if pages else _HEADER + MAX_PASS_ROWS * _FIELDS
        self._host = np.zeros(size, np.int32)
        self.numbers = torch.zeros(size, dtype=torch.int32, device=gpu.device)  # no rows, until one is sent
        self.words = self.numbers.view(torch.int64)

    def send_tokens(self, tokens: Sequence[int]) -> None:
        end = _HEADER + len(tokens) * _FIELDS
        self._host[0], self._host[_HEADER + _TOKEN : end : _FIELDS] = len(tokens), tokens
        self._send(end)

    def send(self, batch: Batch) -> None:
        host, rows = self._host, len(batch.tokens)
        branches = _HEADER + rows * _FIELDS
        records = host[_HEADER:branches].reshape(rows, _FIELDS)
        records[:, :COLUMNS], records[:, _TOKEN], records[:, _ROPE] = batch.places, batch.tokens, 0
        for image_rows, _ in batch.embedded:
            records[image_rows, _TOKEN] ^= -1
        start = branches + len(batch.branches)
        host[branches:start] = batch.branches

        lists: list[int] = []  # all that follows, from `start`
        tasks: list[int] = []
        page_tables, first, longest = [], 0, 0
        for part in batch.parts:
            sequence = part.sequence
            slots = sequence.length + len(sequence.pending)
            page_tables.append(start + len(lists))
            lists += sequence.pages[: -(-slots // PAGE_SLOTS)]
            end_tile = -(-slots // self._tile)
            forks = _forks(part.parents, len(sequence.pending), first) if start > branches else []
            end = first + len(part.tokens)
            for row in range(first, end, self._task_rows):
                last, visits = min(row + self._task_rows, end) - 1, start + len(lists)
                lists += _visits(row, last, forks, sequence.length // self._tile, end_tile)
                tasks += row, last, visits, start + len(lists)
            first, longest = end, max(longest, end_tile)
        records[:, SEQUENCE] = np.take(page_tables, batch.places[:, SEQUENCE])
        for row, positions in batch.rope_positions:
            records[row, _ROPE] = start + len(lists)
            lists += np.array(positions, np.float32).view(np.int32).tolist()
        tasks_at = start + len(lists)
        lists += tasks
        end = start + len(lists)
        host[start:end] = array("i", lists)

        first_word = -(-end // 2)
        if batch.delta_steps:
            words = _delta_words(batch.delta_steps, first_word)
            end = 2 * (first_word + len(words))
            host[2 * first_word : end].view(np.int64)[:] = array("q", words)
        host[:7] = rows, branches, tasks_at, len(tasks) // 4, longest, first_word, len(batch.delta_steps)
        self._send(end)

    def _send(self, size: int) -> None:
        # The memory is not pinned, so CUDA has read it when the call returns, and the next pass may reuse it.
        self.numbers[:size].copy_(torch.from_numpy(self._host[:size]), non_blocking=True)


def _forks(parents: Sequence[int], pending: int, first_row: int) -> list[int]:
    """The rows that are not children of the rows before them."""
    previous = pending - len(parents) - 1
    return [first_row + row for row, parent in enumerate(parents) if parent != previous + row]


def _visits(first: int, last: int, forks: Sequence[int], shared_tiles: int, end_tile: int) -> list[int]:
    """All the rows share the tiles of committed tokens. Past those, only a chain of rows shares."""
    if not (own := [row for row in forks if first < row <= last]):
        return [first, last, 0, end_tile]
    visits = [first, last, 0, shared_tiles]
    for start, end in pairwise([first, *own, last + 1]):
        visits += start, end - 1, shared_tiles, end_tile
    return visits


def _delta_words(plans: Sequence[DeltaPlan], first_word: int) -> list[int]:
    """Where each sequence's steps start, and then the steps: a row, a record, a source and a destination.

    The last three are addresses. 0 means no record, the state that the step before made, or no need to store.
    """
    words = list(accumulate((4 * len(plan.steps) for plan in plans), initial=first_word + len(plans) + 1))
    for plan in plans:
        addresses, made = [_address(state) for state in plan.states], 0
        for row, record, *numbers in plan.steps:
            source, destination = (number if number < 0 else addresses[number] for number in numbers)
            if made == source == destination:
                words[-1] = 0  # this step would overwrite it
            words += (
                row,
                0 if record is None else _address(record),
                0 if source == made else source,
                destination,
            )
            made = destination
    return words


def _address(tensor: Any) -> int:
    return int(tensor.data_ptr())
