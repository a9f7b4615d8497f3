"""Turns drafters' rough probabilities into the chance that a token is accepted."""

from bisect import bisect
from collections import defaultdict

from foredraft.decoding.tree import Node

_EDGES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.85, 0.93, 0.97)
_PRIOR_WEIGHT = 12  # guesses' worth of trust in a drafter's own figure
_MEMORY = 0.995
_CERTAIN = 0.995

# A lookup multiplies a model's odds for its token by 1 + LOOKUP_WEIGHT * its own odds.
LOOKUP_WEIGHT = 1.0
UNLISTED = 0.02  # a model's probability for a looked-up token that it did not list


class _Band:
    """A drafter's record for guesses of about one probability."""

    __slots__ = ("count", "expected", "hits")

    def __init__(self) -> None:
        self.count = self.expected = self.hits = 0.0

    def correct(self, probability: float) -> float:
        surplus = (self.hits - self.expected) / (self.count + _PRIOR_WEIGHT)
        return min(max(probability + surplus, probability / 100), _CERTAIN)

    def observe(self, probability: float, hit: bool) -> None:
        self.count = self.count * _MEMORY + 1
        self.expected = self.expected * _MEMORY + probability
        self.hits = self.hits * _MEMORY + hit


class Chances:
    def __init__(self) -> None:
        self._bands: defaultdict[str, list[_Band]] = defaultdict(
            lambda: [_Band() for _ in range(len(_EDGES) + 1)]
        )

    def after(self, node: Node) -> dict[int, float]:
        """For each token guessed to follow the node, the chance that it does."""
        modelled: dict[int, float] = {}
        looked_up: dict[int, float] = {}
        for name, guess in node.guesses.items():
            if guess:
                bands, chances = self._bands[name], modelled if guess.confidence else looked_up
                for token, probability in zip(guess.tokens, guess.probabilities, strict=True):
                    chance = bands[bisect(_EDGES, probability)].correct(probability)
                    chances[token] = max(chance, chances.get(token, 0.0))
        weights = modelled or looked_up
        unlisted = max(1 - sum(weights.values()), 1 - _CERTAIN)
        if modelled:
            for token, chance in looked_up.items():
                odds = LOOKUP_WEIGHT * chance / (1 - chance)
                weights[token] = weights.get(token, 0.0) * (1 + odds) + UNLISTED * odds
        total = unlisted + sum(weights.values())
        return {token: weight / total for token, weight in weights.items()}

    def observe(self, node: Node, chosen: int) -> None:
        """Every guess at a visited node is evidence, whether or not it was verified."""
        for name, guess in node.guesses.items():
            if guess:
                bands = self._bands[name]
                for token, probability in zip(guess.tokens, guess.probabilities, strict=True):
                    bands[bisect(_EDGES, probability)].observe(probability, token == chosen)
