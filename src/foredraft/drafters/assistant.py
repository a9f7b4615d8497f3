"""Guesses with a Gemma 4 assistant, which reads the target's own KV cache and so keeps nothing."""

from collections.abc import Sequence
from typing import Any

from foredraft.decoding.drafter import Drafter, Frontier
from foredraft.decoding.node import Guess, Node
from foredraft.decoding.planning.costs import PassCosts
from foredraft.decoding.protocols import Assistant, Rows, Target, scratch_sequence
from foredraft.decoding.request import Request
from foredraft.decoding.tree import Tree
from foredraft.drafters.health import Health
from foredraft.drafters.scoring import Asked, score_nodes
from foredraft.drafters.shortlist import Shortlist


class AssistantDrafter(Drafter):
    name = "head"

    def __init__(
        self, target: Target[Any], model: Assistant[Any], health: Health, shortlist: Shortlist
    ) -> None:
        self.model, self._target, self._health, self._shortlist = model, target, health, shortlist
        self.costs = self._measure()
        self._states: dict[Request, dict[Node, Any]] = {}  # what each scored node's children read

    def can_follow(self, node: Node) -> bool:
        return node.parent is None or node.parent.guesses.get(self.name) is not None

    def cost(self, rows: int, context: int, requests: int = 1) -> float:
        return self.costs.seconds(rows, context, requests)

    def forget_costs(self, most_seconds: float) -> None:
        self.costs.restart(min(most_seconds, self.costs.one_row_at_load))

    def propose(self, frontier: Frontier) -> list[Guess | None]:
        self._shortlist.prepare(frontier)
        asked: list[Asked] = [(t.request, nodes, self._rows(t.request, nodes)) for t, nodes in frontier]
        guesses = score_nodes(self.model, self.costs, asked)
        states = iter(self.model.next_states())
        for request, nodes, _ in asked:
            self._states.setdefault(request, {}).update((node, next(states)) for node in nodes)
        return [guesses[node] for _, nodes in frontier for node in nodes]

    def commit(self, tree: Tree, path: Sequence[Node]) -> None:
        self.release(tree.request)
        self._health.observe(tree, path, self.name)
        self._shortlist.learn(tree, path, self.name)

    def release(self, request: Request) -> None:
        self._states.pop(request, None)

    def _measure(self) -> PassCosts:
        with scratch_sequence(self._target, 1) as sequence:
            self._target.extend([Rows.chain(sequence, [0])])
            self._target.keep(sequence, [0])
            (state,) = self._target.captured(sequence, 0, 1)

            def run(rows: int) -> None:
                batch = [Rows(sequence, [0] * rows, [-1] * rows, range(rows), [state] * rows)]
                self.model.extend(batch).top([0], 1)

            return PassCosts.of(run)

    def _rows(self, request: Request, nodes: Sequence[Node]) -> Rows[Any]:
        end = request.sequence.length
        states = [
            self._states[request][node.parent]
            if node.parent
            else self._target.captured(request.sequence, end - 1, end)[0]
            for node in nodes
        ]
        return Rows(request.sequence, [n.token for n in nodes], [-1] * len(nodes), range(len(nodes)), states)
