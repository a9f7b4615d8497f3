"""A Llama-style model on the native kernels, as a `Target`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from foredraft.backends.native import _kernels
from foredraft.backends.native.kv_cache import KVCache, bytes_per_token
from foredraft.backends.native.ops import Floats, NativeOps, Recording
from foredraft.backends.native.pages import PagedSequence, PageTable
from foredraft.checkpoints.weights import RowReader, Weights
from foredraft.decoding.options import MAX_TREE_ROWS
from foredraft.decoding.protocols import MAX_PASS_ROWS, Rows
from foredraft.models.llama import Llama
from foredraft.models.llama_config import LlamaConfig


class NativeScores:
    def __init__(self, processor: _kernels.Processor, logits: Floats) -> None:
        self._processor = processor
        self._logits = logits

    def top(self, rows: Sequence[int], k: int) -> tuple[NDArray[np.int64], Floats]:
        shape = (len(rows), min(k, self._logits.shape[1]))
        ids, values = np.empty(shape, np.int64), np.empty(shape, np.float32)
        self._processor.top_k(self._logits, rows, ids, values)
        return ids, values

    def logits(self, row: int) -> Floats:
        return np.array(self._logits[row])


class NativeTarget:
    scores_trees = True

    def __init__(
        self,
        processor: _kernels.Processor,
        config: LlamaConfig,
        weights: Weights,
        weight_format: str,
        cache_tokens: int,
    ) -> None:
        ops = NativeOps(processor, weight_format)
        model = Llama(config, ops, weights)
        self._embedding = RowReader(model.embedding)
        self._processor = processor
        self.vocab_size = config.vocab_size
        self.weight_bytes = ops.arena.used
        self.cache_bytes_per_token = bytes_per_token(config)

        self.context_length = min(config.context_length, cache_tokens)
        pages = -(-(cache_tokens + MAX_TREE_ROWS) // _kernels.PAGE_SLOTS)
        self._cache = KVCache(config, pages)
        self.page_table = PageTable(pages, _kernels.PAGE_SLOTS, self._cache.copy_page)

        # Two programs, because only some rows go on to the output layer.
        self._body, self._head = Recording(processor, MAX_PASS_ROWS), Recording(processor, MAX_PASS_ROWS)
        self._inputs = self._body.new_value(config.hidden_size)
        self._hidden = model.hidden(self._inputs, self._cache.attend)
        self._wanted = self._head.new_value(config.hidden_size)
        self._logits = model.logits(self._wanted)

    def open(self, tokens: Sequence[int]) -> PagedSequence:
        return self.page_table.open(tokens)

    def reserve(self, sequence: PagedSequence, slots: int) -> bool:
        return self.page_table.reserve(sequence, slots)

    def extend(self, batch: Sequence[Rows[PagedSequence]]) -> NativeScores:
        tokens: list[int] = []
        wanted: list[int] = []
        for rows in batch:
            wanted += [len(tokens) + row for row in rows.wanted]
            tokens += rows.tokens
            rows.sequence.pending += rows.tokens
            rows.sequence.parents += rows.parents
        self._inputs.buffer[: len(tokens)] = self._embedding[tokens]
        self._body.program.run_sequences(
            [
                (rows.sequence.pages, rows.sequence.length, rows.sequence.parents, len(rows.tokens))
                for rows in batch
            ]
        )
        if wanted:
            self._wanted.buffer[: len(wanted)] = self._hidden.buffer[wanted]
            self._head.program.run_rows(len(wanted))
        return NativeScores(self._processor, self._logits.buffer[: len(wanted)])

    def keep(self, sequence: PagedSequence, path: Sequence[int]) -> None:
        assert [sequence.parents[row] for row in path] == [-1, *path][:-1]
        for place, row in enumerate(path):
            if row != place:
                self._cache.move_slot(sequence.pages, sequence.length + row, sequence.length + place)
        sequence.tokens += [sequence.pending[row] for row in path]
        sequence.pending, sequence.parents = [], []

    def release(self, sequence: PagedSequence) -> None:
        self.page_table.release(sequence)

    def clear_cache(self) -> None:
        self.page_table.forget()
