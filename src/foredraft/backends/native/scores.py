"""The output layer, which only some of a pass's rows reach, and its results."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from foredraft.backends.native import _kernels
from foredraft.backends.native.ops import Floats, Recording, Traced
from foredraft.decoding.protocols import MAX_PASS_ROWS

Ids = NDArray[np.int64]


class Stage:
    """A function of each row alone, recorded as a program of its own."""

    def __init__(
        self, processor: _kernels.Processor, width: int, function: Callable[[Traced], Traced]
    ) -> None:
        self.processor = processor
        self._recording = Recording(processor, MAX_PASS_ROWS)
        self._inputs = self._recording.new_value(width)
        self._outputs = function(self._inputs)

    def __call__(self, rows: Floats) -> Floats:
        """The result is valid until the next call."""
        if len(rows):
            self._inputs.buffer[: len(rows)] = rows
            self._recording.program.run_rows(len(rows))
        return self._outputs.buffer[: len(rows)]


class NativeScores:
    def __init__(self, processor: _kernels.Processor, logits: Floats) -> None:
        self._processor = processor
        self._logits = logits

    def top(self, rows: Sequence[int], k: int) -> tuple[Ids, Floats]:
        shape = (len(rows), min(k, self._logits.shape[1]))
        ids, values = np.empty(shape, np.int64), np.empty(shape, np.float32)
        self._processor.top_k(self._logits, rows, ids, values)
        return ids, values

    def logits(self, row: int) -> Floats:
        return np.array(self._logits[row])


class SubsetScores(NativeScores):
    """Logits of the tokens in `vocabulary` only, given out under their own ids."""

    def __init__(
        self, processor: _kernels.Processor, logits: Floats, vocabulary: Ids, vocab_size: int
    ) -> None:
        super().__init__(processor, logits)
        self._vocabulary, self._vocab_size = vocabulary, vocab_size

    def top(self, rows: Sequence[int], k: int) -> tuple[Ids, Floats]:
        places, values = super().top(rows, k)
        return self._vocabulary[places], values

    def logits(self, row: int) -> Floats:
        logits = np.full(self._vocab_size, -np.inf, np.float32)
        logits[self._vocabulary] = self._logits[row]
        return logits
