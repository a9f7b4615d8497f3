"""Logits that stay on their device until something needs a whole row."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]


class TorchScores:
    def __init__(self, logits: torch.Tensor, vocabulary: Ids | None = None, vocab_size: int = 0) -> None:
        """With a `vocabulary`, the logits are for those ids only."""
        self.on_device, self._vocabulary, self._vocab_size = logits, vocabulary, vocab_size

    def top(self, rows: Sequence[int], k: int) -> tuple[Ids, Floats]:
        if k == 1:
            places, values = self._best[0][list(rows), None], self._best[1][list(rows), None]
        else:
            places, values = _fetch(*self.on_device[list(rows)].topk(min(k, self.on_device.shape[1])))
            order = np.lexsort((places, -values))  # topk leaves ties in any order
            places, values = np.take_along_axis(places, order, 1), np.take_along_axis(values, order, 1)
        return places if self._vocabulary is None else self._vocabulary[places], values

    def logits(self, row: int) -> Floats:
        own: Floats = self.on_device[row].float().cpu().numpy().copy()
        if self._vocabulary is None:
            return own
        logits = np.full(self._vocab_size, -np.inf, np.float32)
        logits[self._vocabulary] = own
        return logits

    @cached_property
    def _best(self) -> tuple[Ids, Floats]:
        """Of every row at once, so that a greedy verification waits for the device once."""
        return _fetch(*self.on_device.max(-1))


def _fetch(values: torch.Tensor, places: torch.Tensor) -> tuple[Ids, Floats]:
    both = torch.stack([values.float(), places.float()]).cpu().numpy()  # float32 holds any id exactly
    return both[1].astype(np.int64), both[0]
