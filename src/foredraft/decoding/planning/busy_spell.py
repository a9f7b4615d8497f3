"""Notices when other programs have stopped slowing the machine.

A busy spell misleads the planner. A small model suffers more from it than the target does, and is left with a
debt or a high price. Since it then rests, no pass would show that it pays again.
"""

import math

_RATE = 0.25  # at which the mean follows the passes
_LARGEST_STEP = math.log(2)  # so that one stalled pass is no spell
_RECOVERY = math.log(1.5)  # how much quicker the passes must have become


class BusySpell:
    """Follows how slow the passes of one kind of load are, beside their times at load."""

    def __init__(self) -> None:
        self._mean = self._highest = 0.0  # logarithms

    def has_ended(self, slowness: float) -> bool:
        """Counts a pass that took so many times its usual time. It is true once for each recovery."""
        self._mean += _RATE * max(-_LARGEST_STEP, min(math.log(slowness) - self._mean, _LARGEST_STEP))
        self._highest = max(self._highest, self._mean)
        if ended := self._mean < self._highest - _RECOVERY:
            self._mean = self._highest = math.log(slowness)
        return ended
