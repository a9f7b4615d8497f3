"""Enters a finished round in its request's statistics and depth policy."""

from collections.abc import Sequence

from foredraft.decoding.tree import Node, Tree, verified_children


def tally_round(tree: Tree, path: Sequence[Node], **seconds: float) -> None:
    request, stats = tree.request, tree.request.stats
    accepted = list(path[1:])
    last_drafts = verified_children(path[-1])
    accepted += [draft for draft in last_drafts if draft.token == request.tokens[-1]]  # it ended the reply
    depth = max(node.depth for node in tree.rows)

    stats.rounds += 1
    stats.target_passes += 1
    stats.drafted += len(tree.rows) - 1
    stats.accepted += len(accepted)
    stats.bonus += len(path) > 1 and not last_drafts
    stats.rounds_by_depth[depth] += 1
    stats.rounds_by_accepted[len(accepted)] += 1
    for node in tree.rows[1:]:
        stats.drafted_by[node.drafter()] += 1
    for node in accepted:
        stats.accepted_by[node.drafter()] += 1
    for phase, spent in seconds.items():
        stats.seconds[phase] += spent
    if request.drafters:
        stats.stops[_why_drafting_ended(tree)] += 1
    request.depth_policy.observe(depth, len(accepted))


def _why_drafting_ended(tree: Tree) -> str:
    """Judged at the end of the likeliest branch."""
    tip = next(node for node in tree.rows if not verified_children(node))
    if tip.ended:
        return tip.ended
    if len(tree.rows) == tree.max_rows:
        return "max_rows"
    everyone_asked = len(tip.guesses) == len(tree.request.drafters)
    return "no_guess" if everyone_asked and not any(tip.guesses.values()) else "cost"
