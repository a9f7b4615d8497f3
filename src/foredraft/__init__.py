"""Speculative decoding: the same text, sooner."""

from foredraft.decoding.options import Sampling, Speculation
from foredraft.decoding.protocols import Drafter
from foredraft.decoding.reply import Chunk, Reply, Stats, TokenLogprobs
from foredraft.decoding.tree import Guess, Node, Tree
from foredraft.engine import Engine
from foredraft.errors import InputError

__all__ = [
    "Chunk",
    "Drafter",
    "Engine",
    "Guess",
    "InputError",
    "Node",
    "Reply",
    "Sampling",
    "Speculation",
    "Stats",
    "TokenLogprobs",
    "Tree",
]
