"""Grows trees a level at a time and prunes nothing: the policies with a set depth, and rejection sampling."""

from collections.abc import Sequence

from foredraft.decoding.node import Node
from foredraft.decoding.planning.growth import LEAST_CHANCE, Grower
from foredraft.decoding.planning.prices import Prices
from foredraft.decoding.tree import Tree

_STRONG_LOOKUP = 0.75  # a looked-up guess this sure extends a chain without asking a model


def grow_by_level(trees: Sequence[Tree], grower: Grower, prices: Prices) -> list[Node]:
    chosen: list[Node] = []
    room = {tree: tree.max_rows - 1 for tree in trees}
    levels = {tree: [tree.root] for tree in trees}
    while levels := {tree: level for tree, level in levels.items() if level and room[tree]}:
        lookups, models = grower.serving(list(levels))
        for lookup in lookups:
            grower.ask(lookup, list(levels.items()))
        for model in models:
            price = prices.of_row() + prices.of_drafting(model, len(levels)) / len(levels)
            least_chance = price / grower.acceptance_rate(model)
            grower.ask(model, [(t, level) for t, level in levels.items() if _asks(t, level, least_chance)])
        for tree, level in levels.items():
            levels[tree] = children = _next_level(tree, level, prices)[: room[tree]]
            room[tree] -= len(children)
            prices.take(len(children))
            chosen += children
    return chosen


def _asks(tree: Tree, level: list[Node], least_chance: float) -> bool:
    """Whether to ask a model. Rejection sampling must decide that before the draw, to stay unbiased."""
    speculation, tip = tree.request.speculation, level[0]
    if speculation.acceptance != "rejection":
        return True
    surest = max((guess.probabilities[0] for guess in tip.guesses.values() if guess), default=0.0)
    if tip.drawn() or surest >= _STRONG_LOOKUP:
        return False
    return speculation.policy != "auto" or tip.chance > least_chance


def _next_level(tree: Tree, level: list[Node], prices: Prices) -> list[Node]:
    children = [child for node in level for child in node.children.values() if not node.ended]
    speculation = tree.request.speculation
    if speculation.acceptance == "rejection" and children:
        if drawn := level[0].drawn():  # it is verified whatever it is
            return [level[0].children[drawn.tokens[0]]]
        if speculation.policy == "auto":
            children = [child for child in children if child.chance > max(prices.of_row(), LEAST_CHANCE)]
    return sorted(children, key=lambda node: -node.chance)[: tree.max_width]
