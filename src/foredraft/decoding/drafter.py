"""The protocol that every drafter implements."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from foredraft.decoding.node import Guess, Node
from foredraft.decoding.request import Request
from foredraft.decoding.tree import Tree

Frontier = Sequence[tuple[Tree, Sequence[Node]]]


@runtime_checkable
class Drafter(Protocol):
    """A way of guessing. Subclass it and write `name` and `propose`; the rest is optional.

    A drafter cannot change a reply. A hook that raises fails the request that it was called for.
    """

    name: str
    block_sizes: tuple[int, int] | None = None  # the least and greatest block for the tiers policy

    def propose(self, frontier: Frontier) -> Sequence[Guess | None]:
        """A guess at what follows each node, in order. None means no opinion."""

    def serves(self, request: Request) -> bool:
        """Whether this drafter guesses for the request. If not, no other hook is called for it."""
        return True

    def can_follow(self, node: Node) -> bool:
        """Whether this drafter can yet be asked what follows the node."""
        return True

    def cost(self, rows: int, context: int, requests: int = 1) -> float:
        """Seconds that `propose` takes for `rows` nodes of requests with `context` tokens in all.

        Zero marks a lookup, which is asked freely.
        """
        return 0.0

    def forget_costs(self, most_seconds: float) -> None:
        """Forgets times that a busy machine has inflated, and expects one row to take at most so long."""
        return None

    def backlog(self, request: Request) -> float:
        """The seconds of prefill that this drafter needs before it can guess for the request."""
        return 0.0

    def read_prompt(self, request: Request) -> None:
        """Prepares for a request, before its first `propose`. `commit` and `release` come only after this."""
        return None

    def commit(self, tree: Tree, path: Sequence[Node]) -> None:
        """Learns a round's outcome: `path` holds the nodes whose rows the target kept, root first."""
        return None

    def release(self, request: Request) -> None:
        """Drops the request's state. Unless `request.over`, it was evicted, and may start again."""
        return None

    def clear_cache(self) -> None:
        return None
