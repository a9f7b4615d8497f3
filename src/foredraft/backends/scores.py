"""`Scores` that wrap a device's own."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from foredraft.backends.device import Floats, Ids
from foredraft.decoding.protocols import Scores


class SubsetScores:
    """Logits of the tokens in `vocabulary` only, given out under their own ids."""

    def __init__(self, scores: Scores, vocabulary: Ids, vocab_size: int) -> None:
        self._scores, self._vocabulary, self._vocab_size = scores, vocabulary, vocab_size

    def top(self, rows: Sequence[int], k: int) -> tuple[Ids, Floats]:
        places, values = self._scores.top(rows, k)
        return self._vocabulary[places], values

    def logits(self, row: int) -> Floats:
        logits = np.full(self._vocab_size, -np.inf, np.float32)
        logits[self._vocabulary] = self._scores.logits(row)
        return logits


class LazyScores:
    """Computes a row only if it is asked about."""

    def __init__(self, score_row: Callable[[int], Scores]) -> None:
        self._row = cache(score_row)

    def top(self, rows: Sequence[int], k: int) -> tuple[Ids, Floats]:
        ids, logits = zip(*(self._row(row).top([0], k) for row in rows), strict=True)
        return np.concatenate(ids), np.concatenate(logits)

    def logits(self, row: int) -> Floats:
        return self._row(row).logits(0)
