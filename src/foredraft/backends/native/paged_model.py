"""What targets and heads share on the native kernels: sequences of rows in a paged KV cache."""

from collections.abc import Sequence

from foredraft.backends.native import _kernels
from foredraft.backends.native.kv_cache import KVCache
from foredraft.backends.native.ops import Recording
from foredraft.backends.native.pages import PagedSequence, PageTable
from foredraft.checkpoints.weights import Tensor
from foredraft.decoding.options import MAX_TREE_ROWS
from foredraft.decoding.protocols import MAX_PASS_ROWS, Rows
from foredraft.models.llama_config import LlamaConfig


class PagedModel:
    """A subclass records its layers in `_body`, from `_inputs`."""

    scores_trees = True

    def __init__(
        self,
        processor: _kernels.Processor,
        config: LlamaConfig,
        embedding: Tensor,
        cache_tokens: int,
        captures: int = 0,
    ) -> None:
        self._processor = processor
        self._embedding = embedding.table()
        self.vocab_size = embedding.shape[0]
        pages = -(-(cache_tokens + MAX_TREE_ROWS) // _kernels.PAGE_SLOTS)
        self._cache = KVCache(config, pages, captures)
        self.page_table = PageTable(pages, _kernels.PAGE_SLOTS, self._cache.copy_page)
        self._body = Recording(processor, MAX_PASS_ROWS)
        self._inputs = self._body.new_value(config.hidden_size)

    def open(self, tokens: Sequence[int], origin: int = 0) -> PagedSequence:
        return self.page_table.open(tokens, origin)

    def reserve(self, sequence: PagedSequence, slots: int) -> bool:
        return self.page_table.reserve(sequence, slots)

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

    def _run_body(self, batch: Sequence[Rows[PagedSequence]]) -> list[int]:
        """Returns where the wanted rows are in the body's buffers."""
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
        return wanted
