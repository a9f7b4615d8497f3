"""Decides what to draft in a round, and which drafts the target verifies."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from foredraft.decoding.costs import PassCosts
from foredraft.decoding.growth import LEAST_CHANCE, Grower
from foredraft.decoding.options import MAX_TREE_ROWS
from foredraft.decoding.prices import Prices, Throughput
from foredraft.decoding.protocols import Drafter, Target
from foredraft.decoding.request import Request
from foredraft.decoding.tree import Node, Tree

# Tuned on the bundled prompts, with SmolLM2-135M drafting for 1.7B.
LOOKUP_CHANCE = 0.1  # least chance of a node that lookups are asked about
EXPAND_CHANCE = 0.12  # and of one that a model is asked about
RUNNER_UP = 0.35  # the share of the remaining probability that a model's second guess has
FORESIGHT = 1.5  # a pass is worth more than its own nodes, as it allows the next


class Planner:
    def __init__(self, target: Target[Any], drafters: Sequence[Drafter], costs: PassCosts) -> None:
        self._scores_trees = target.scores_trees
        self._lookups = [drafter for drafter in drafters if not drafter.cost(1, 0)]
        self._models = [drafter for drafter in drafters if drafter not in self._lookups]
        self._grower = Grower(target.vocab_size)
        self._throughput: defaultdict[int, Throughput] = defaultdict(Throughput)  # by batch size
        self.costs = costs

    def prepare(self, request: Request) -> None:
        """Lets drafters read the prompt, unless even a good guess would cost more than it saves."""
        context = len(request.tokens)
        for drafter in request.drafters:
            saving = self._grower.promise(drafter) * self.costs.seconds(1, context)
            if request.speculation.policy != "auto" or drafter.cost(1, context) < saving:
                drafter.read_prompt(request)

    def plan(self, requests: Sequence[Request], other_rows: int) -> list[Tree]:
        """A tree for each request, for a pass that also reads `other_rows` of prompts."""
        trees = [self._plant(request, MAX_TREE_ROWS // len(requests)) for request in requests]
        context = sum(len(request.tokens) for request in requests)
        prices = Prices(self.costs, self._throughput[len(trees)], len(trees), other_rows, context)
        by_value: list[Tree] = []
        by_level: list[Tree] = []
        for tree in trees:
            speculation = tree.request.speculation
            if tree.request.drafters:
                prunable = speculation.policy == "auto" and speculation.acceptance != "rejection"
                (by_value if prunable else by_level).append(tree)
        chosen = self._grow_by_level(by_level, prices) if by_level else []
        if by_value:
            chosen += self._grow_by_value(by_value, prices)
        for tree in trees:
            tree.settle(set(chosen))
        for model in self._models:
            if not any(model.name in tree.root.guesses for tree in trees):
                self._grower.rest(model)
        return trees

    def learn(self, paths: Sequence[tuple[Tree, Sequence[Node]]], seconds: float) -> None:
        """Takes in a round that verified these trees and read no prompt."""
        for tree, path in paths:
            self._grower.learn(tree.request, path)
        if seconds and any(tree.request.drafters for tree, _ in paths):
            context = sum(len(tree.request.tokens) for tree, _ in paths)
            plain = self.costs.seconds(len(paths), context, len(paths))
            self._throughput[len(paths)].observe(
                sum(len(path) for _, path in paths) / len(paths), seconds / plain
            )

    def _plant(self, request: Request, share_of_rows: int) -> Tree:
        speculation = request.speculation
        width = speculation.width or (MAX_TREE_ROWS if speculation.policy == "auto" else 1)
        if speculation.acceptance == "rejection" or not self._scores_trees:
            width = 1
        return Tree(request, request.depth_policy.depth, width, min(speculation.max_rows, share_of_rows))

    def _grow_by_level(self, trees: Sequence[Tree], prices: Prices) -> list[Node]:
        """Keeps the likeliest nodes of each level, and never prunes one later."""
        chosen: list[Node] = []
        rows = dict.fromkeys(trees, 1)
        levels = {tree: [tree.root] for tree in trees}
        while levels := {
            tree: level for tree, level in levels.items() if level and rows[tree] < tree.max_rows
        }:
            for lookup in self._lookups:
                self._grower.ask(lookup, levels)
            for model in self._models:
                asked = {
                    tree: level
                    for tree, level in levels.items()
                    if self._wants(model, tree, level, prices, len(levels))
                }
                self._grower.ask(model, asked)
            for tree, level in levels.items():
                children = self._next_level(tree, level, prices)[: tree.max_rows - rows[tree]]
                levels[tree] = children
                rows[tree] += len(children)
                prices.take(len(children))
                chosen += children
        return chosen

    def _wants(self, model: Drafter, tree: Tree, level: list[Node], prices: Prices, sharing: int) -> bool:
        """Under rejection sampling this is the last choice: it may not depend on what the model draws."""
        speculation, tip = tree.request.speculation, level[0]
        if speculation.acceptance != "rejection":
            return True
        guesses = [guess for guess in tip.guesses.values() if guess]
        if any(guess.confidence or guess.probabilities[0] >= 0.75 for guess in guesses):
            return False
        price = prices.of_row(0) + prices.of_drafting(model, sharing) / sharing
        return speculation.policy != "auto" or tip.chance * self._grower.promise(model) > price

    def _next_level(self, tree: Tree, level: list[Node], prices: Prices) -> list[Node]:
        children = [child for node in level for child in node.children.values() if not node.ended]
        speculation = tree.request.speculation
        if speculation.acceptance == "rejection" and children:
            (tip,) = level
            drawn = [(name, guess) for name, guess in tip.guesses.items() if guess and guess.confidence]
            if drawn:  # a draw must be verified whatever it is, and judged as that drafter's alone
                name, guess = drawn[0]
                tip.guesses = {name: guess}
                return [tip.children.get(guess.tokens[0]) or tree.add(tip, guess.tokens[0])]
            if speculation.policy == "auto":
                children = [child for child in children if child.chance > max(prices.of_row(0), LEAST_CHANCE)]
        return sorted(children, key=lambda node: -node.chance)[: tree.max_width]

    def _grow_by_value(self, trees: Sequence[Tree], prices: Prices) -> list[Node]:
        """Drafts while a pass adds more expected tokens than its time is worth, then prunes."""

        def likely() -> dict[Tree, list[Node]]:
            return {tree: [node for node in tree.nodes if node.chance >= LOOKUP_CHANCE] for tree in trees}

        while True:
            while sum(self._grower.ask(lookup, likely()) for lookup in self._lookups):
                pass
            ranked = _rank(trees)
            count, value = prices.best_cut([node.chance for _, node in ranked])
            for model in self._models:
                if frontier := self._worth_asking(model, trees, ranked, value, prices):
                    self._grower.ask(model, frontier)
                    break
            else:
                return [node for _, node in ranked[:count]]

    def _worth_asking(
        self,
        model: Drafter,
        trees: Sequence[Tree],
        ranked: list[tuple[Tree, Node]],
        value: float,
        prices: Prices,
    ) -> dict[Tree, list[Node]]:
        promise = self._grower.promise(model)
        chances = [node.chance for _, node in ranked]
        count, _ = prices.best_cut(chances)
        frontier: dict[Tree, list[Node]] = {}
        rows = 0
        for tree, node in [*((tree, tree.root) for tree in trees), *ranked[:count]]:
            if (
                node.chance >= EXPAND_CHANCE
                and not node.ended
                and model.name not in node.guesses
                and model in tree.request.drafters
            ):
                frontier.setdefault(tree, []).append(node)
                rows += 1
                unexplained = node.chance - sum(child.chance for child in node.children.values())
                chances += [unexplained * promise, unexplained * (1 - promise) * RUNNER_UP]
        if not rows:
            return {}
        gain = prices.best_cut(sorted(chances, reverse=True))[1] - value
        return frontier if gain * FORESIGHT > prices.of_drafting(model, rows) else {}


def _rank(trees: Iterable[Tree]) -> list[tuple[Tree, Node]]:
    """Drafts within their trees' limits, likeliest first. Any prefix holds its nodes' parents."""
    ranked = []
    for tree in trees:
        kept, widths = {tree.root}, Counter[int]()
        for node in sorted(tree.nodes[1:], key=lambda node: -node.chance):
            if node.chance < LEAST_CHANCE or len(kept) == tree.max_rows:
                break
            if node.parent in kept and widths[node.depth] < tree.max_width:
                kept.add(node)
                widths[node.depth] += 1
                ranked.append((tree, node))
    return sorted(ranked, key=lambda entry: -entry[1].chance)
