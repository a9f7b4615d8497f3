"""A Gemma 4 assistant on a PyTorch device. Its rows name the target's sequences, and change nothing."""

from collections.abc import Sequence

import numpy as np
import torch

from foredraft.backends.batch import Batch
from foredraft.backends.torch.attention import Pass, Style
from foredraft.backends.torch.ops import TorchOps
from foredraft.backends.torch.scores import TorchScores
from foredraft.backends.torch.target import TorchTarget
from foredraft.cache.pages import PagedSequence
from foredraft.decoding.protocols import Rows
from foredraft.errors import InputError
from foredraft.models.heads.assistant import Assistant, AssistantCheckpoint, SharedKV


class TorchAssistant:
    def __init__(self, checkpoint: AssistantCheckpoint, ops: TorchOps, target: TorchTarget) -> None:
        if not target.scores_trees:
            raise InputError("an assistant cannot read this model's cache; use a draft model")
        self._cache, self._ops, self.vocab_size = target.cache, ops, target.vocab_size
        self._embedding, self._cache_dtype = target.model.get_input_embeddings().weight, target.model.dtype
        sources = {}
        for layer, kind in enumerate(target.config.layer_types):
            if target.config.kv_sharing_modes[layer] != "reuse":
                own = target.config.per_layer_config[layer]
                sources[kind == "sliding_attention"] = SharedKV(layer, own.num_key_value_heads, own.head_dim)
        decoder = checkpoint.config.reading(sources)
        self._specs, self._model = decoder.attention, Assistant(checkpoint, decoder, ops)
        self._scored_clusters = checkpoint.config.scored_clusters
        if (tokens := checkpoint.cluster_tokens) is not None:
            self._cluster_tokens, self._output = self._cache.index(tokens), ops.tensor(checkpoint.output)

    @torch.inference_mode()
    def extend(self, batch: Sequence[Rows[PagedSequence]]) -> TorchScores:
        described, dtype = Batch(batch, "peek"), self._ops.dtype
        current = Pass(self._cache, described, self._specs)

        def attend(layer: int, queries: torch.Tensor, *_: object, sinks: object = None) -> torch.Tensor:
            spec, rotated = self._specs[layer], current.split_heads(layer, queries, queries, queries)[0]
            assert spec.source is not None
            style = Style(spec.window, spec.scale)
            return current.recall(spec.source, rotated.to(self._cache_dtype), style).flatten(1).to(dtype)

        embeddings = self._embedding[self._cache.index(np.array(described.tokens, np.int64))]
        states = torch.stack([state.to(dtype) for rows in batch for state in rows.states])
        self._hidden = self._model.hidden(embeddings.to(dtype), states, attend)
        logits = self._model.logits(self._hidden)
        if self._scored_clusters:
            tokens = self._cluster_tokens[logits.topk(self._scored_clusters).indices].flatten(1)
            scored = (self._output[tokens] @ self._hidden[:, :, None])[..., 0]
            logits = scored.new_full((len(tokens), len(self._output)), -torch.inf).scatter(1, tokens, scored)
        return TorchScores(logits)

    @torch.inference_mode()
    def next_states(self) -> torch.Tensor:
        return self._model.next_state(self._hidden)
