"""Verification: decides which drafts stand, by choosing tokens from rows already computed."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from foredraft.decoding.node import Node
from foredraft.decoding.protocols import HotScores, Scores
from foredraft.decoding.sampler import Ids, Reals, SamplingScores
from foredraft.decoding.tree import Tree


def await_scores(trees: Sequence[Tree], scores: Scores) -> dict[int, int]:
    """Waits for a device. One that can sample does so now for every row, since any may be visited.

    Returns the greedy choice at the roots' rows, which are sure to be visited, and so are asked for together.
    """
    if isinstance(scores, SamplingScores):
        nodes = [(tree.request.sampler, node) for tree in trees for node in tree.rows]
        draws = [
            sampler.draw(row, node.depth) for row, (sampler, node) in enumerate(nodes) if sampler.can_draw
        ]
        if scores.draw(draws):
            return {}
    if isinstance(scores, HotScores):
        scores.hot.top([0], 1)
        return {}
    roots, row = [], 0
    for tree in trees:
        if tree.request.sampler.is_greedy:
            roots.append(row)
        row += len(tree.rows)
    ids, logits = scores.top(roots or [0], 1)
    if not math.isfinite(sum(logits.ravel().tolist())):
        return {}  # each request's sampler then looks at its own row, and fails only that request
    return dict(zip(roots, ids.ravel().tolist(), strict=False))


def walk(tree: Tree, scores: Scores, first_row: int, choices: Mapping[int, int]) -> list[Node]:
    """Commits a token at each node from the root down, and returns the nodes visited.

    Under exact acceptance each token is the sampler's own choice from the row that plain decoding
    would have computed, so drafts decide only how many rows were ready.
    """
    request, node, path = tree.request, tree.root, []
    acceptance = request.speculation.acceptance
    while True:
        assert node.row is not None
        row = first_row + node.row
        path.append(node)
        drafts = acceptance != "exact" and node.verified_children()
        last = False
        if drafts and acceptance == "hot" and isinstance(scores, HotScores):
            token = request.sampler.choose_among(scores.hot, row)
            if last := all(draft.token != token for draft in drafts):
                token = request.sampler.choose(scores, row)
        elif drafts and acceptance == "rejection":
            (draft,) = drafts
            drawn = node.drawn()
            q = drawn.drawn_from if drawn and drawn.drawn_from else {draft.token: 1.0}
            ids, p = request.sampler.distribution(scores, row)
            token = accept_or_replace(draft.token, q, ids, p, request.verdicts)
        else:
            token = choices[row] if row in choices else request.sampler.choose(scores, row)
        child = node.children.get(token)
        if child and child.row is None:
            child = None
        request.commit(token, scores, row, child.drafter() if child else None)
        if child is None or last or request.finish_reason:
            return path
        node = child


def accept_or_replace(
    draft: int, q: Mapping[int, float], ids: Ids, p: Reals, random: np.random.Generator
) -> int:
    """The textbook rule for a draft drawn from q, where the target gives `ids` (ascending) probabilities p.

    A token x is drafted and accepted with probability min(p, q), and the replacement supplies the
    missing max(p - q, 0), so x comes out with probability p. That needs `random` to be independent
    of the draw.
    """
    proposed, mass = np.fromiter(q, np.int64), np.fromiter(q.values(), np.float64)
    if random.random() * q[draft] < p[ids == draft].sum():
        return draft
    places = np.minimum(np.searchsorted(ids, proposed), len(ids) - 1)
    shared = ids[places] == proposed
    residual = p.copy()
    residual[places[shared]] -= mass[shared]
    residual = np.maximum(residual, 0)
    if not residual.any():  # p and q differ only by rounding
        residual = p
    return int(random.choice(ids, p=residual / residual.sum()))
