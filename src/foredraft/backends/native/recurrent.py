"""A native target with gated-delta layers, whose sequences have a state beside their pages."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property
from typing import NamedTuple

import numpy as np

from foredraft.backends.batch import Batch
from foredraft.backends.hardware import memory_limit
from foredraft.backends.native import _kernels
from foredraft.backends.native.memory import reserve
from foredraft.backends.native.target import NativeTarget
from foredraft.cache.pages import PagedSequence
from foredraft.cache.recurrent import RecurrentStates, Saved
from foredraft.decoding.protocols import MAX_PASS_ROWS
from foredraft.models.family import ModelConfig

_MEMORY_SHARE = 1 / 16
_LEAST_STATES, _MOST_STATES = 3, 128


class StateBudget(NamedTuple):
    states: int
    state_floats: int
    record_floats: int

    @property
    def bytes(self) -> int:
        return 4 * (self.states * self.state_floats + MAX_PASS_ROWS * self.record_floats)


def state_budget(config: ModelConfig) -> StateBudget:
    if not (layers := config.shapes.deltas):
        return StateBudget(0, 0, 0)
    state, record = (len(layers) * x for x in _kernels.GatedDelta(*astuple(layers[0])).layer_floats())
    fitting = int(memory_limit() * _MEMORY_SHARE) // (4 * state)
    return StateBudget(min(max(fitting, _LEAST_STATES), _MOST_STATES), state, record)


class RecurrentTarget(NativeTarget):
    _just_saved: Sequence[Saved] = ()  # by the last pass, and not yet offered to the disk

    @cached_property
    def states(self) -> RecurrentStates:
        count, state, record = state_budget(self.config)
        return RecurrentStates(
            count,
            lambda: reserve(4 * state, huge_pages=state > 1 << 20).view(np.float32),
            lambda: np.empty(record, np.float32),
        )

    def open(self, tokens: Sequence[int], cache_salt: int = 0) -> PagedSequence:
        """It starts where there is both a saved state and the KV cache before it."""
        sequence = self._open_in_memory(tokens, cache_salt)
        if not self.disk or not (found := self.disk.restore_state(tokens, cache_salt, sequence.length)):
            return sequence
        self.release(sequence)
        (length, data), (_, state, record) = found, state_budget(self.config)
        floats = data.view(np.float32)
        due = list(floats[state:].reshape(-1, record))
        self.states.save([Saved(list(tokens[:length]), cache_salt, floats[:state], due)])
        return self._open_in_memory(tokens, cache_salt)

    def _open_in_memory(self, tokens: Sequence[int], cache_salt: int) -> PagedSequence:
        known = list(tokens)
        while True:
            saved = self.states.find(known, cache_salt)
            sequence = super().open(saved.tokens if saved else [], cache_salt)
            if not saved or sequence.length == len(saved.tokens):
                self.states.open(sequence, saved, list(tokens))
                return sequence
            known = known[: sequence.length]
            super().release(sequence)

    def reserve(self, sequence: PagedSequence, slots: int) -> bool:
        return super().reserve(sequence, slots) and self.states.reserve(sequence)

    def keep(self, sequence: PagedSequence, path: Sequence[int]) -> None:
        self.states.keep(sequence, path)
        super().keep(sequence, path)
        self._just_saved = [saved for saved in self._just_saved if not self._write(sequence, saved)]

    def release(self, sequence: PagedSequence) -> None:
        self.states.release(sequence)
        if self.disk and (saved := self.states.find(sequence.tokens, sequence.cache_salt)):
            self._write(sequence, saved)
        super().release(sequence)

    def _write(self, sequence: PagedSequence, saved: Saved) -> bool:
        """Offers the state to the disk, if it is of this sequence."""
        own = saved.cache_salt == sequence.cache_salt and saved.tokens == sequence.tokens[: len(saved.tokens)]
        if own and self.disk:
            arrays = [array.view(np.uint8) for array in (saved.state, *saved.due)]
            self.disk.save_state(sequence, len(saved.tokens), arrays)
        return own

    def clear_cache(self) -> None:
        self.states.saved.clear()
        super().clear_cache()

    def _run_body(self, batch: Batch, only_to_cache: bool = False) -> None:
        rule = self._ops.delta_rule
        assert rule
        plans, saving = self.states.plan(batch.parts)
        rule.plan(plans)
        try:
            super()._run_body(batch, only_to_cache)
        finally:
            rule.plan([])  # it would keep the states alive
        self.states.save(saving)
        self._just_saved = saving
