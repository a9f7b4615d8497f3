"""Guesses that text repeats: what followed the last few tokens before will follow them again."""

from foredraft.decoding.drafter import Drafter, Frontier
from foredraft.decoding.node import Guess
from foredraft.decoding.request import Request
from foredraft.drafters.text_index import TextIndex

MAX_TOKENS = 100_000  # the newest of each running request, in at most 4.4 MB
_ODDS = 0.3  # a request repeats its own text twice as readily as another's
_PIECE = 4096  # tokens indexed in a round, which takes about 10 ms


class NgramDrafter(Drafter):
    name = "ngram"

    def __init__(self) -> None:
        self._indexes: dict[Request, TextIndex] = {}
        self._indexed: dict[Request, int] = {}  # up to which token

    def serves(self, request: Request) -> bool:
        return request.speculation.ngram

    def read_prompt(self, request: Request) -> None:
        self._indexes[request] = TextIndex(min(len(request.tokens) + request.tokens_left, MAX_TOKENS), _ODDS)
        self._indexed[request] = max(len(request.tokens) - MAX_TOKENS, 0)

    def propose(self, frontier: Frontier) -> list[Guess | None]:
        guesses = []
        for tree, nodes in frontier:
            tokens, index = tree.request.tokens, self._indexes[tree.request]
            if nodes[0].parent is None:
                start = self._indexed[tree.request]
                index.extend(tokens[start : start + _PIECE])
                self._indexed[tree.request] = min(start + _PIECE, len(tokens))
            guesses += [index.guess_after(tokens, node) for node in nodes]
        return guesses

    def release(self, request: Request) -> None:
        self._indexes.pop(request, None)
        self._indexed.pop(request, None)
