"""A Gemma 4 assistant on the native kernels. Its rows name the target's sequences, and change nothing."""

from collections.abc import Sequence

import numpy as np

from foredraft.backends.batch import Batch
from foredraft.backends.native import _kernels
from foredraft.backends.native.ops import Floats, NativeOps, Recording
from foredraft.backends.native.scores import NativeScores
from foredraft.backends.native.target import NativeTarget
from foredraft.cache.pages import PagedSequence
from foredraft.checkpoints.tensor import decode
from foredraft.decoding.protocols import MAX_PASS_ROWS, Rows
from foredraft.models.gemma4 import Gemma4Config
from foredraft.models.heads.assistant import Assistant, AssistantCheckpoint, SharedKV


class NativeAssistant:
    def __init__(
        self,
        processor: _kernels.Processor,
        checkpoint: AssistantCheckpoint,
        weight_format: str,
        target: NativeTarget,
    ) -> None:
        assert isinstance(target.config, Gemma4Config)
        layers = enumerate(zip(target.config.attention, target.config.sliding, strict=True))
        sources = {
            slides: SharedKV(i, spec.kv_heads, spec.head_dim) for i, (spec, slides) in layers if spec.stores
        }
        decoder = checkpoint.config.reading(sources)
        model = Assistant(checkpoint, decoder, NativeOps(processor, weight_format))
        self._processor, self._cache, self._checkpoint = processor, target.lend_cache(decoder), checkpoint
        self._embedding, self.vocab_size = checkpoint.embedding.table(), target.vocab_size

        self._body = Recording(processor, MAX_PASS_ROWS)
        self._inputs, self._states = (self._body.new_value(target.config.hidden_size) for _ in range(2))
        self._hidden = model.hidden(self._inputs, self._states, self._cache.attend)
        self._logits, self._next_states = model.logits(self._hidden), model.next_state(self._hidden)
        if (tokens := checkpoint.cluster_tokens) is not None:
            self._cluster_rows = np.asarray(checkpoint.output.mapped()[tokens])  # [cluster, token, as stored]

    def extend(self, batch: Sequence[Rows[PagedSequence]]) -> NativeScores:
        described = Batch(batch, "peek")
        count = self._row_count = len(described.tokens)
        self._inputs.buffer[:count] = self._embedding[described.tokens]
        self._states.buffer[:count] = [state for rows in batch for state in rows.states]
        self._cache.run(self._body, described)
        scores = NativeScores(self._processor, self._logits.buffer[:count])
        return self._within_clusters(scores) if self._checkpoint.config.clusters else scores

    def next_states(self) -> Floats:
        return self._next_states.buffer[: self._row_count].copy()

    def _within_clusters(self, clusters: NativeScores) -> NativeScores:
        """Scores the tokens of each row's best clusters: typically a sixty-fourth of the output layer."""
        config, output, tokens = (
            self._checkpoint.config,
            self._checkpoint.output,
            self._checkpoint.cluster_tokens,
        )
        assert tokens is not None
        logits = np.full((self._row_count, tokens.size), -np.inf, np.float32)
        for row, best in enumerate(clusters.top(range(self._row_count), config.scored_clusters)[0]):
            weights = decode(self._cluster_rows[best], output.dtype).astype(np.float32, copy=False)
            logits[row, tokens[best]] = np.einsum("ctw,w->ct", weights, self._hidden.buffer[row])
        return NativeScores(self._processor, logits)
