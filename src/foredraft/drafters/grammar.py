"""Guesses the tokens that a request's grammar forces, which costs nothing and is never wrong."""

import numpy as np

from foredraft.decoding.protocols import Drafter, Frontier
from foredraft.decoding.request import Request
from foredraft.decoding.tree import Guess


class GrammarDrafter(Drafter):
    name = "grammar"

    def serves(self, request: Request) -> bool:
        return request.sampling.constrained

    def propose(self, frontier: Frontier) -> list[Guess | None]:
        masks = (tree.request.sampler.allowed(node.path()) for tree, nodes in frontier for node in nodes)
        return [
            Guess([int(mask.argmax())], [1.0]) if mask is not None and np.count_nonzero(mask) == 1 else None
            for mask in masks
        ]
