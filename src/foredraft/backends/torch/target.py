"""Any of transformers' language models, as a `Target`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from foredraft.backends.batch import Batch, Parts
from foredraft.backends.device import Ids
from foredraft.backends.scores import SubsetScores
from foredraft.backends.torch.attention import AttendingCache, Pass
from foredraft.backends.torch.packing import NO_MASK, windows_of
from foredraft.backends.torch.scores import TorchScores, target_scores
from foredraft.cache.paged import Paged, pages_for, slots_of
from foredraft.cache.pages import PagedSequence
from foredraft.decoding.protocols import HotScores, Scores
from foredraft.errors import InputError
from foredraft.models.heads.assistant import SharedKV


class TorchTarget(Paged):
    """For a model that has been given our attention."""

    def __init__(self, model: Any, cache_tokens: int, captures: Sequence[int] = ()) -> None:
        self.cache = AttendingCache(pages_for(cache_tokens), model.device)
        super().__init__(self.cache)
        self.model, self.config = model, model.config.get_text_config(decoder=True)
        self.vocab_size = int(self.config.vocab_size)
        self.context_length = min(context_length_of(self.config) or cache_tokens, cache_tokens)
        self.hot_vocabulary: Ids | None = None
        self._captures, self._decoder = captures, model.get_decoder()
        self._windows = windows_of(self.config)

    @torch.inference_mode()
    def extend(self, batch: Parts) -> Scores:
        groups = self._groups(batch)
        logits = [self._run(Batch([batch[place] for place in group])) for group in groups]
        if len(groups) > 1:
            each = {
                place: own
                for group, joined in zip(groups, logits, strict=True)
                for place, own in zip(group, joined.split([len(batch[p].wanted) for p in group]), strict=True)
            }
            logits = [torch.cat([each[place] for place in range(len(batch))])]
        if self.hot_vocabulary is None or not any(rows.hot for rows in batch):
            return target_scores(logits[0])
        hot = TorchScores(logits[0][:, self.cache.index(self.hot_vocabulary)])
        return HotScores(TorchScores(logits[0]), SubsetScores(hot, self.hot_vocabulary, self.vocab_size))

    def captured(self, sequence: PagedSequence, start: int, stop: int) -> torch.Tensor:
        return self.cache.states(slots_of(sequence, start, stop))

    def shared_kv(self) -> dict[bool, SharedKV]:
        if not self.scores_trees:
            raise InputError("an assistant cannot read this model's cache; use a draft model")
        config = self.config
        layers = enumerate(zip(config.layer_types, config.per_layer_config, strict=True))
        return {
            kind == "sliding_attention": SharedKV(layer, own.num_key_value_heads, own.head_dim)
            for layer, (kind, own) in layers
            if config.kv_sharing_modes[layer] != "reuse"
        }

    def _groups(self, batch: Parts) -> list[list[int]]:
        """The rows that can share a call of the model. Images need one of their own."""
        alone = [[place] for place, rows in enumerate(batch) if rows.images]
        together = [place for place, rows in enumerate(batch) if not rows.images]
        return [*alone, together] if together else alone

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        current = Pass(self.cache, batch)
        inputs = {"current_pass": current, "windows": self._windows, "use_cache": False}
        return inputs | {"position_ids": current.positions[None], "attention_mask": NO_MASK}

    def _run(self, batch: Batch) -> torch.Tensor:
        tokens, wanted = (self.cache.index(np.array(x, np.int64)) for x in (batch.tokens, batch.wanted))
        inputs = self._inputs(batch)
        states: dict[int, torch.Tensor] = {}
        with ExitStack() as hooks:
            for index in self._captures:
                hooks.enter_context(self._watch(index, states))
            if images := batch.parts[0].images:  # only the model knows their positions, and what they may see
                inputs |= {"position_ids": None, "attention_mask": None, **images.inputs}
                shift = partial(_note_shift, batch.parts[0].sequence)
                hooks.enter_context(self._decoder.register_forward_pre_hook(shift, with_kwargs=True))
            output = self.model(input_ids=tokens[None], logits_to_keep=wanted, **inputs)
        logits: torch.Tensor = output.logits[0]
        if states:
            self.cache.store_states(batch, [states[index][0] for index in self._captures])
        return logits if len(logits) == len(wanted) else logits[wanted]  # older models score every row

    def _watch(self, index: int, states: dict[int, torch.Tensor]) -> Any:
        def note_input(_: object, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            states[index] = arguments[0] if arguments else named["hidden_states"]

        def note_output(_: object, __: object, output: Any) -> None:
            states[index] = output if isinstance(output, torch.Tensor) else output[0]

        layers = self._layers
        if index < len(layers):
            return layers[index].register_forward_pre_hook(note_input, with_kwargs=True)
        return (layers[-1] if index == len(layers) else self._decoder).register_forward_hook(note_output)

    @cached_property
    def _layers(self) -> torch.nn.ModuleList:
        for module in self._decoder.modules():
            if isinstance(module, torch.nn.ModuleList) and len(module) == self.config.num_hidden_layers:
                return module
        raise InputError(
            f"a head cannot read the layers of a {self.config.model_type} model; use a draft model"
        )


def context_length_of(config: Any) -> int | None:
    """None for a model with no limit of its own."""
    values = config.to_dict()
    names = (config.attribute_map.get("max_position_embeddings", "max_position_embeddings"), "max_seq_len")
    length = next((int(values[name]) for name in names if (values.get(name) or 0) > 0), None)
    rope = values.get("rope_parameters") or {}
    if length and rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return length


def _note_shift(sequence: PagedSequence, _: object, __: object, named: dict[str, Any]) -> None:
    if (positions := named.get("position_ids")) is not None:
        sequence.shift = int(positions.max()) + 1 - positions.shape[-1]
