"""Runs a model with gated-delta layers, whose sequences have a state beside their pages."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from foredraft.backends.batch import Batch
from foredraft.backends.device import Array
from foredraft.backends.runners.target import TargetRunner
from foredraft.cache.pages import PagedSequence
from foredraft.cache.recurrent import RecurrentStates, Saved
from foredraft.decoding.protocols import MAX_PASS_ROWS

_MEMORY_SHARE = 1 / 16
_LEAST_STATES, _MOST_STATES = 3, 128


class StateBudget(NamedTuple):
    states: int
    state_floats: int
    record_floats: int

    @property
    def bytes(self) -> int:
        return 4 * (self.states * self.state_floats + MAX_PASS_ROWS * self.record_floats)


def state_budget(state_floats: int, record_floats: int, memory: int) -> StateBudget:
    fitting = int(memory * _MEMORY_SHARE) // (4 * state_floats)
    return StateBudget(min(max(fitting, _LEAST_STATES), _MOST_STATES), state_floats, record_floats)


class RecurrentTarget(TargetRunner):
    _just_saved: Sequence[Saved] = ()  # by the last pass, and not yet offered to the disk

    def __init__(self, budget: StateBudget, *arguments: Any) -> None:
        super().__init__(*arguments)
        count, state, record = self._budget = budget
        self.states = RecurrentStates(
            count, partial(self.device.zeros, state), partial(self.device.zeros, record)
        )

    def open(self, tokens: Sequence[int], cache_salt: int = 0) -> PagedSequence:
        """It starts where there is both a saved state and the KV cache before it."""
        sequence = self._open_in_memory(tokens, cache_salt)
        if not self.disk or not (found := self.disk.restore_state(tokens, cache_salt, sequence.length)):
            return sequence
        self.release(sequence)
        (length, data), (_, state, record) = found, self._budget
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

    def _run(self, batch: Batch) -> Array:
        batch.delta_steps, saving = self.states.plan(batch.parts)
        states = super()._run(batch)
        self.states.save(saving)
        self._just_saved = saving
        return states
