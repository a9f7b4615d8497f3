"""The tokens that a drafter with a large vocabulary scores: the common ones, and those lately of use.

Most of a small drafter's weights are its output layer, and a text needs few of its tokens. A token that is
missing from the list is only never drafted, because the target scores them all.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from foredraft.decoding.drafter import Frontier
from foredraft.decoding.node import Node
from foredraft.decoding.protocols import ReorderableOutput
from foredraft.decoding.request import Request
from foredraft.decoding.sampler import Ids
from foredraft.decoding.tree import Tree

LENGTH = 32_768  # a vocabulary of up to twice this is scored whole, since little time would be saved
_COMMON_SHARE = 1 / 4  # of the list is always the lowest ids, which tokenizers give to the commonest tokens
_RANKED = 32  # how many of the target's best tokens are added at each position
# And how many where it chose an unlisted one. The text has then changed its language or its subject.
_RANKED_AFTER_MISS = 1024
_OVERLAP = 4  # tokens of a text that are spelt again with new ones, since a drafter's token may span both

Respell = Callable[[Sequence[int]], Sequence[int]]  # from the target's tokens to the drafter's, for one text


class Shortlist:
    """Keeps the tokens worth scoring in the first columns of a drafter's output layers.

    It starts with the lowest ids. Requests' own tokens, and those that the target ranks high, then replace
    the ones that have gone unused for longest. It serves one tenant at a time, since drafts would show
    another which tokens are on it. It does nothing unless it has a large layer that can be reordered.
    """

    def __init__(self, layers: Sequence[ReorderableOutput] = ()) -> None:
        """`layers` are one model's or a chain of heads', and so have the same tokens."""
        self._layers = [layer for layer in layers if layer.can_reorder and len(layer.tokens) > 2 * LENGTH]
        self._last_used = -np.arange(LENGTH)  # by column; the rarest tokens are the first to be replaced
        self._additions = 0  # the clock of `_last_used`
        self._read = WeakKeyDictionary[Request, int]()  # how many of each request's tokens have been added
        self._respell: Respell | None = None
        self._tenant = 0
        self._first_tokens = np.array(self._layers[0].tokens[:LENGTH] if self._layers else [])
        for layer in self._layers:
            layer.score_first(LENGTH)

    def translate_with(self, respell: Respell) -> None:
        """Makes the list serve a drafter whose tokenizer is not the target's."""
        self._respell = respell
        self._respell_token = lru_cache(LENGTH)(lambda token: respell([token]))

    def prepare(self, frontier: Frontier) -> None:
        """Readies the layers for a pass over these nodes, and adds any new tokens of their requests."""
        if not self._layers:
            return
        requests = [tree.request for tree, _ in frontier]
        if requests[0].tenant != self._tenant and all(request.over for request in self._read):
            self._hand_over(requests[0].tenant)
        for request in filter(self._may_share, requests):
            if (read := self._read.get(request, 0)) < len(request.tokens):
                self._read[request] = len(request.tokens)
                text = request.tokens[max(read - _OVERLAP, len(request.tokens) - LENGTH // 4, 0) :]
                self._add(self._respell(text) if self._respell else text)
        for layer in self._layers:
            layer.score_first(LENGTH if all(map(self._may_share, requests)) else len(layer.tokens))

    def learn(self, tree: Tree, path: Sequence[Node], drafter: str) -> None:
        """Adds the target's best tokens at each of a round's positions, if the drafter took part in it."""
        if not (self._layers and drafter in tree.root.guesses and self._may_share(tree.request)):
            return
        chosen = self._columns(self._in_own_tokens(tree.request.tokens[-len(path) :]))
        self._add(self._in_own_tokens(tree.best_tokens(path, _RANKED)))
        if (chosen >= LENGTH).any():  # an unlisted token is seldom drafted, so it is likely the round's last
            self._add(self._in_own_tokens(tree.best_tokens(path[-1:], _RANKED_AFTER_MISS)))

    def _may_share(self, request: Request) -> bool:
        """Whether a request may use and change the list. For any other, the drafter scores every token.

        Under the inexact rules of acceptance, drafts affect the text, which other requests must not.
        """
        is_exact = request.speculation.acceptance == "exact"
        return is_exact and not request.private and request.tenant == self._tenant

    def _hand_over(self, tenant: int) -> None:
        """Puts back the tokens that the list began with, so that nothing of the last tenant's is left."""
        columns = self._layers[0].columns[self._first_tokens]
        added, evicted = np.setdiff1d(np.arange(LENGTH), columns), columns[columns >= LENGTH]
        for layer in self._layers:
            layer.swap(added, evicted)
        self._last_used[self._layers[0].columns[self._first_tokens]] = -np.arange(LENGTH)
        self._tenant = tenant

    def _in_own_tokens(self, tokens: Sequence[int]) -> Sequence[int]:
        return [own for token in tokens for own in self._respell_token(token)] if self._respell else tokens

    def _columns(self, tokens: Sequence[int]) -> Ids:
        """The distinct columns of those of the tokens that the layers have."""
        columns, ids = self._layers[0].columns, np.array(tokens, np.int64)
        found = np.unique(columns[ids[ids < len(columns)]])
        return found[found >= 0]

    def _add(self, tokens: Sequence[int]) -> None:
        self._additions += 1
        columns, common = self._columns(tokens), int(_COMMON_SHARE * LENGTH)
        self._last_used[columns[columns < LENGTH]] = self._additions
        if len(unlisted := columns[columns >= LENGTH][: LENGTH // 2]):
            stalest = common + np.argpartition(self._last_used[common:], len(unlisted))[: len(unlisted)]
            self._last_used[stalest] = self._additions
            for layer in self._layers:
                layer.swap(stalest, unlisted)
