"""Decides what to draft in a round, and which drafts the target verifies."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from foredraft.decoding.drafter import Drafter
from foredraft.decoding.node import Node
from foredraft.decoding.options import MAX_TREE_ROWS
from foredraft.decoding.planning.allowance import Allowance, Load, Spending
from foredraft.decoding.planning.busy_spell import BusySpell
from foredraft.decoding.planning.by_level import grow_by_level
from foredraft.decoding.planning.by_value import grow_by_value
from foredraft.decoding.planning.costs import PassCosts
from foredraft.decoding.planning.growth import Grower
from foredraft.decoding.planning.policies import DepthPolicy
from foredraft.decoding.planning.prices import Prices, Throughput
from foredraft.decoding.protocols import Target
from foredraft.decoding.request import Request, failing
from foredraft.decoding.tree import Tree, weighs_drafts

_HOPED_SHARE = 0.1  # of a plain pass: the most that a drafter's is expected to take after a busy spell


class FinishedPass(NamedTuple):
    """What the allowance needs to know of one of the target's passes."""

    accepted: Mapping[Request, int]  # drafts, for each request that it decoded or, if none, that it prefilled
    rows: int
    context: int  # the cached tokens of all its requests
    plain_share: float  # of its time, that it would have taken without drafts
    slowness: float  # its time over what it would have taken at load, or 0 if it prefilled
    others_wait: bool  # for a place in the batch


class Planner:
    """Gives each request of a round a tree of the drafts that are worth verifying."""

    def __init__(self, target: Target[Any], drafters: Sequence[Drafter], costs: PassCosts) -> None:
        self.costs = costs
        self._scores_trees = target.scores_trees
        self._grower = Grower(drafters, target.vocab_size)
        self._throughput: defaultdict[int, Throughput] = defaultdict(Throughput)  # by batch size
        self._drafters = drafters
        self._policies: WeakKeyDictionary[Request, DepthPolicy] = WeakKeyDictionary()
        self._allowances: dict[Load, Allowance] = {}
        self._busy_spells = defaultdict[Load, BusySpell](BusySpell)
        self._spending = Spending()  # in this round

    def enrol(self, request: Request) -> None:
        working = [drafter for drafter in self._drafters if drafter.name not in self._grower.failed]
        serving = [d for d in working if request.speculation.policy != "off" and d.serves(request)]
        self._policies[request] = DepthPolicy.of(request.speculation, serving)
        request.drafters = [drafter.name for drafter in serving]

    def plan(self, requests: Sequence[Request], other_rows: int, demand: int = 0) -> list[Tree]:
        """A tree for each request, for a pass that also prefills `other_rows`.

        Time taken from prefill delays a batch of `demand` requests, and is priced for that batch.
        """
        share_of_rows = MAX_TREE_ROWS // len(requests)
        trees = [self._new_tree(request, share_of_rows) for request in requests]
        if not (drafting := [tree for tree in trees if tree.request.drafters]):
            return trees
        start, self._spending = time.perf_counter(), Spending()
        allowance = self._allowance_for(Load.of(requests))
        by_level = [tree for tree in drafting if not tree.prunable]
        by_value = [tree for tree in drafting if tree.prunable]
        looked_up = [tree for tree in by_value if allowance.allows_lookups(tree.request)]
        models = self._grower.serving(by_value)[1] if allowance.allows_models(requests) else []
        if by_level or looked_up or models:
            batch = max(demand, len(trees))
            throughput = self._throughput[batch]
            context = sum(len(request.tokens) for request in requests)
            prices = Prices(self.costs, throughput.speedup, len(trees), other_rows, context, batch)
            chosen = grow_by_level(by_level, self._grower, prices) if by_level else []
            if by_value:
                with self._lending(allowance, by_value, models):
                    chosen += grow_by_value(by_value, self._grower, prices, looked_up, models)
                self._spending.passes = prices.draft_seconds
                if not other_rows:
                    tokens = 1 + sum([node.chance for node in chosen]) / len(trees)
                    throughput.observe(tokens, prices.plain_passes())
            verified = set(chosen)
            for tree in drafting:
                tree.settle(verified)
            self._spending.seconds = time.perf_counter() - start
        self._grower.count_idle_rounds(drafting)
        return trees

    def commit(self, tree: Tree, path: Sequence[Node]) -> None:
        if not (request := tree.request).drafters:
            return
        start = time.perf_counter()
        for drafter in self._drafters:
            if drafter.name in request.drafting and drafter.name not in self._grower.failed:
                drafter.commit(tree, path)
        self._policies[request].observe(tree.depth, len(path) - 1)
        if tree.root.guesses:
            self._grower.learn(request, path)
            self._spending.seconds += time.perf_counter() - start

    def settle(self, finished: FinishedPass) -> None:
        """Enters a pass in the allowance."""
        spending, self._spending = self._spending, Spending()
        requests = list(finished.accepted)
        drafted = [request for request in requests if request.drafters]
        if not drafted or not all(map(weighs_drafts, drafted)):
            return
        # The table gives the seconds, since one stalled pass would seem a great gain or loss.
        load = Load.of(requests)
        seconds = self.costs.expected(finished.rows, finished.context, len(requests))
        plain = finished.plain_share * seconds
        saved = self._seconds_saved(finished, load, plain) - (seconds - plain)
        self._allowance_for(load).settle(spending, plain, saved)
        slowness = finished.slowness
        if slowness and self.costs.follows_clock and self._busy_spells[load].has_ended(slowness):
            self._start_afresh(load, slowness * self.costs.one_row_at_load)

    def release(self, request: Request) -> None:
        for drafter in self._drafters:
            if drafter.name in request.drafting:
                with failing(request):
                    drafter.release(request)
                request.drafting.remove(drafter.name)

    def _seconds_saved(self, finished: FinishedPass, load: Load, plain_seconds: float) -> float:
        """The time that plain decoding would take for a pass's accepted drafts."""
        accepted, context, count = finished.accepted, finished.context, len(finished.accepted)
        if not (tokens := sum(accepted.values())):
            return 0.0
        a_pass = min(self.costs.expected(count, context, count), plain_seconds)
        if finished.others_wait or not load.large:
            return tokens * a_pass / count
        # The batch lasts as long as its slowest request. The others' drafts save later rows, but no pass.
        half = count // 2
        without_half = self.costs.expected(count - half, context * (count - half) // count, count - half)
        a_row = min(max(a_pass - without_half, 0) / half, a_pass / count)
        slowest = max(accepted, key=lambda request: request.tokens_left + accepted[request])
        return tokens * a_row + accepted[slowest] * (a_pass - count * a_row)

    def _start_afresh(self, load: Load, one_row_seconds: float) -> None:
        """Forgets the debts and the times of a busy spell."""
        del self._allowances[load]
        self.costs.restart(one_row_seconds)
        for drafter in self._drafters:
            drafter.forget_costs(_HOPED_SHARE * one_row_seconds)

    def _allowance_for(self, load: Load) -> Allowance:
        if load not in self._allowances:
            self._allowances[load] = Allowance(load, self.costs.expected(1, 0, 1))
        return self._allowances[load]

    @contextmanager
    def _lending(
        self, allowance: Allowance, trees: Sequence[Tree], models: Sequence[Drafter]
    ) -> Iterator[None]:
        """Lends the block's time to the requests whose text a model catches up with in it."""
        behind = [
            (tree, model.name, seconds)
            for tree in trees
            for model in models
            if model.name in tree.request.drafters and (seconds := model.backlog(tree.request))
        ]
        start = time.perf_counter()
        yield
        spent = time.perf_counter() - start
        self._spending.backlog = sum(seconds for tree, name, seconds in behind if name in tree.root.guesses)
        for tree, name, seconds in behind:
            if name in tree.root.guesses:
                allowance.lend(tree.request, spent * seconds / self._spending.backlog)
            else:
                allowance.call_in(tree.request)

    def _new_tree(self, request: Request, share_of_rows: int) -> Tree:
        if not request.drafters:
            return Tree(request, 0, 1, 1)
        speculation = request.speculation
        width = speculation.width or (MAX_TREE_ROWS if speculation.policy == "auto" else 1)
        if speculation.acceptance == "rejection" or not self._scores_trees:
            width = 1
        return Tree(request, self._policies[request].depth, width, min(speculation.max_rows, share_of_rows))
