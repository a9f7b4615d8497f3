"""How the times of passes of different sizes compare, for the estimate of a reply's speed-up."""

import math
from collections import Counter, defaultdict
from copy import deepcopy

from foredraft.decoding.planning.costs import PassCosts

_LARGEST_ERROR = math.log(1.5)  # a greater difference between two passes is a stall
_LEAST_RATE = 0.05  # at which a size's correction follows the comparisons


class RelativeCosts:
    """The planner's table as it was timed at load, corrected by comparing each pass with the one before.

    The planner's live table would not do. When the machine gets busy, it blames the sizes that are in use, so
    a plain pass, which is seldom run, seems to have stayed quick. Two passes in a row meet the same machine.
    """

    def __init__(self, at_load: PassCosts) -> None:
        self._at_load = deepcopy(at_load)
        self._corrections = defaultdict[int, float](float)  # logarithms of factors, by row count
        self._comparisons = Counter[int]()  # by row count
        self._previous: tuple[int, int, int, float] | None = None

    def ratio(self, rows: int, other_rows: int, context: int, sequences: int) -> float:
        """How long a pass of `rows` takes, as a multiple of a pass of `other_rows` over the same context."""
        return self._seconds(rows, context, sequences) / self._seconds(other_rows, context, sequences)

    def slowness(self, rows: int, context: int, sequences: int, seconds: float) -> float:
        """A pass's seconds, as a multiple of what it would have taken at load."""
        return seconds / self._seconds(rows, context, sequences)

    def observe(self, rows: int, context: int, sequences: int, seconds: float) -> None:
        """Learns from a pass, if the one before it had another size."""
        previous, self._previous = self._previous, (rows, context, sequences, seconds)
        if previous is None or previous[0] == rows or not (seconds and previous[3]):
            return
        expected = self._seconds(rows, context, sequences) / self._seconds(*previous[:3])
        error = max(-_LARGEST_ERROR, min(math.log(seconds / previous[3] / expected), _LARGEST_ERROR))
        # The size that has been compared less often takes more of the blame.
        for size, sign in ((rows, 1), (previous[0], -1)):
            self._corrections[size] += sign * error * max(1 / (2 + self._comparisons[size]), _LEAST_RATE)
            self._comparisons[size] += 1

    def _seconds(self, rows: int, context: int, sequences: int) -> float:
        return self._at_load.expected(rows, context, sequences) * math.exp(self._corrections[rows])
