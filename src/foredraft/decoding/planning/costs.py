"""How long a model's pass takes: a table by row count, timed at load and corrected by every pass."""

import math
import time
from bisect import bisect_left, insort
from collections.abc import Callable, Mapping
from typing import Any

from foredraft.decoding.protocols import MAX_PASS_ROWS, Model, Rows

_TIMED_ROWS = (8, 16, 32, 64, 128)
_ROWS_COST = 1.15  # timing goes on to more rows until a pass takes this many times one row's
_LOAD_SECONDS = 0.25  # and after that, while it has taken less than this

_DRIFT_RATE = 0.1  # at which the whole table follows the machine's speed
_LEAST_RATE = 0.04  # at which one entry follows its own passes
_OPTIMISM = 0.2  # off the extra rows of an entry not yet confirmed, so that one slow timing cannot bar it
_ROWS_PER_KV_READ = 4  # attention's arithmetic for this many rows takes as long as reading the cache


class PassCosts:
    """The seconds of a model's pass: a table by row count, interpolated, plus a term for attention.

    No shape is assumed, since kernels that work on blocks of rows make steps.
    """

    follows_clock = True  # false in a table of stated costs, which real passes must not change

    def __init__(
        self, one_row: float, per_row: float, per_context: float, timed: Mapping[int, float] | None = None
    ) -> None:
        """Beyond the `timed` counts, a pass is taken to cost `per_row` a row, and at least `one_row`."""
        self._table = {1: one_row, **(timed or {})}
        while (rows := 2 * max(self._table)) <= MAX_PASS_ROWS:
            self._table[rows] = max(one_row, per_row * rows)
        self._table_at_load, self.one_row_at_load, self._per_context = self._table, one_row, per_context
        self.restart(one_row)

    def restart(self, one_row: float) -> None:
        """Goes back to the table as it was timed at load, scaled so that one row takes these seconds."""
        self._table, self._rows = dict(self._table_at_load), sorted(self._table_at_load)
        self._passes = dict[int, int]()  # observed, by row count
        self._drift = one_row / self.one_row_at_load if self.one_row_at_load else 1.0

    @classmethod
    def measure(cls, model: Model[Any]) -> "PassCosts":
        sequence = model.open([])

        def run(rows: int) -> None:
            model.reserve(sequence, rows)
            # Different tokens, so that a mixture of experts reads as many experts as real rows would.
            tokens = [row * 7919 % model.vocab_size for row in range(rows)]
            # Asking for a result waits for a device that works in the background.
            model.extend([Rows(sequence, tokens, range(-1, rows - 1), range(rows))]).top([0], 1)
            model.keep(sequence, [])

        costs = cls.of(run, getattr(model, "context_length", MAX_PASS_ROWS))  # a head has no limit
        model.release(sequence)
        return costs

    @classmethod
    def of(cls, run: Callable[[int], None], max_rows: int = MAX_PASS_ROWS) -> "PassCosts":
        """Times `run`, a pass over so many rows. A slow model gets few passes, to keep loading short."""

        def timed(rows: int) -> float:
            start = time.perf_counter()
            run(rows)
            return time.perf_counter() - start

        one = min(timed(1), timed(1))  # the first is a warm-up
        table, spent = {}, 2 * one
        for rows in _TIMED_ROWS:
            table[rows] = timed(rows)
            if spent + 2 * table[rows] < _LOAD_SECONDS:  # a quick pass feels the cost of a new shape most
                table[rows] = min(table[rows], timed(rows))
                spent += table[rows]
            spent += table[rows]
            if 2 * rows > max_rows or table[rows] > one * (_ROWS_COST if spent > _LOAD_SECONDS else 2):
                break
        # A token's KV is typically a ten-thousandth of the weights.
        return cls(one, table[rows] / rows, one / 10_000, table)

    def seconds(self, rows: int, context: int, sequences: int = 1) -> float:
        """The time of a pass over these rows. `context` counts the cached tokens of all the sequences."""
        return self.seconds_of_each(range(rows, rows + 1), context, sequences)[0]

    def seconds_of_each(self, counts: range, context: int, sequences: int) -> list[float]:
        """The time of a pass of each size. The planner asks in every round, so the loop makes few calls."""
        table, passes, drift, least = self._table, self._passes, self._drift, self._weights(sequences)
        attention = self._attention(counts.start, context, sequences)
        per_row = self._attention(counts.start + 1, context, sequences) - attention
        seconds, optimism = [], _OPTIMISM / sequences  # a batch has too many sizes of pass to try them all
        for rows in counts:
            weights = table.get(rows) or self._weights(rows)
            if weights > least:
                weights -= optimism * (weights - least) / (1 + passes.get(rows, 0))
            seconds.append(drift * (weights + attention))
            attention += per_row
        return seconds

    def expected(self, rows: int, context: int, sequences: int) -> float:
        """The table's seconds for a pass, without the discount that gets untried sizes tried."""
        return self._drift * (self._weights(rows) + self._attention(rows, context, sequences))

    def observe(self, rows: int, context: int, sequences: int, seconds: float) -> None:
        """Moves each term toward the measurement, as far as that term is responsible for the estimate."""
        weights, attention = self._weights(rows), self._attention(rows, context, sequences)
        total = weights + attention
        ratio = seconds / (self._drift * total)
        error = math.log(0.5 if ratio < 0.5 else 2.0 if ratio > 2 else ratio)  # a stall is not a trend
        if rows not in self._table:
            insort(self._rows, rows)
        passes = self._passes[rows] = self._passes.get(rows, 0) + 1
        # An entry's first passes say more about the entry than about the machine.
        rate = max(1 / (1 + passes), _LEAST_RATE)
        self._table[rows] = weights * math.exp(rate * error * weights / total)
        self._per_context *= math.exp(_DRIFT_RATE * error * attention / total)
        self._drift *= math.exp(_DRIFT_RATE * (1 - rate) * error)

    def _weights(self, rows: int) -> float:
        if rows in self._table:
            return self._table[rows]
        table, place = self._table, bisect_left(self._rows, rows, 1)
        if place == len(self._rows):
            return table[self._rows[-1]] * rows / self._rows[-1]
        low, high = self._rows[place - 1], self._rows[place]
        return table[low] + (table[high] - table[low]) * (rows - low) / (high - low)

    def _attention(self, rows: int, context: int, sequences: int) -> float:
        return self._per_context * context * (1 + (rows / sequences - 1) / _ROWS_PER_KV_READ)
