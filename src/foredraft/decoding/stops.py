"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back any text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, piece: str) -> str:
        """The text that is now safe to show."""
        if not self._stops:
            return piece
        text = self._held + piece
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found, self._held = True, ""
            return text[: min(starts)]
        unsure = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(unsure, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held
