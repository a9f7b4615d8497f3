"""The one decode loop. Plain decoding is a tree with only a root; a lone request is a batch of one."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.decoding.acceptance import await_scores
from foredraft.decoding.drafter import Drafter
from foredraft.decoding.node import Node
from foredraft.decoding.planning.costs import PassCosts
from foredraft.decoding.planning.planner import FinishedPass, Planner
from foredraft.decoding.planning.relative_costs import RelativeCosts
from foredraft.decoding.protocols import Rows, Scores, Target
from foredraft.decoding.request import Request, failing
from foredraft.decoding.scheduler import Scheduler
from foredraft.decoding.tally import tally_round
from foredraft.decoding.tree import Tree
from foredraft.decoding.walk import walk


class Core:
    """The decode loop. Any thread may `add` a request, but only one at a time may `step`."""

    def __init__(
        self, target: Target[Any], drafters: Sequence[Drafter], costs: PassCosts, max_batch: int
    ) -> None:
        self._target = target
        self.planner = Planner(target, drafters, costs)
        self._relative_costs = RelativeCosts(costs)
        self.scheduler = Scheduler(target, max_batch, self.planner.release)

    def add(self, request: Request) -> None:
        with failing(request):
            self.planner.enrol(request)
            self.scheduler.add(request)

    def step(self) -> None:
        """One target pass. Chunks go to the requests' outboxes, and failures to their `error`."""
        involved: list[Request] = []
        try:
            decoding, prefills = self.scheduler.schedule()
            involved = [*decoding, *prefills]
            self._round(decoding, prefills)
        except BaseException as error:
            if involved and isinstance(error, Exception):
                self._blame(involved, error)
                return
            # Any of them may be half way through a commit, or through being scheduled.
            for request in involved or self.scheduler.running:
                request.error = RuntimeError(f"the pass that this request shared was stopped by {error!r}")
            raise
        finally:
            self.scheduler.sweep()

    def _blame(self, involved: Sequence[Request], error: Exception) -> None:
        """Fails a request that was alone in the pass. Several are evicted, to be retried one at a time."""
        for request in reversed(involved):
            self._publish(request)
            if len(involved) == 1:
                request.error = error
            elif not request.over:
                request.suspect = True
                self.scheduler.evict(request)

    def _round(self, decoding: list[Request], prefills: dict[Request, Sequence[int]]) -> None:
        if not decoding and not prefills:
            return self.scheduler.images.pause()
        sequences, clock = self.scheduler.running, time.perf_counter
        start = clock()
        prefill_rows = sum(map(len, prefills.values()))
        demand = self.scheduler.demand() if prefills else 0
        trees = self.planner.plan(decoding, prefill_rows, demand) if decoding else []
        batch = [tree.to_rows(sequences[tree.request]) for tree in trees]
        for request, tokens in prefills.items():
            cached = sequences[request].length
            wanted = request.wanted_rows(cached, len(tokens))
            images, length = request.images_after(cached), len(request.tokens)
            batch.append(Rows.chain(sequences[request], tokens, wanted, images, length))
        context = sum([rows.sequence.length for rows in batch])
        drafted = clock()
        scores = self._target.extend(batch)
        choices = await_scores(trees, scores) if trees else {}  # so that the pass is timed, not the call
        scored = clock()

        row, paths = 0, []
        for tree in trees:
            if path := self._verify(tree, scores, row, choices):
                paths.append((tree, path))
            row += len(tree.rows)
        walked = clock()
        for request, rows in zip(prefills, batch[len(trees) :], strict=True):
            self._target.keep(rows.sequence, range(len(rows.tokens)))
            if rows.wanted:
                with failing(request):
                    request.prefilled(scores, range(row, row + len(rows.wanted)))
                row += len(rows.wanted)
            request.stats.target_passes += 1
            request.stats.seconds["prompt"] += clock() - drafted

        pass_seconds, plain_share, slowness = scored - drafted, 1.0, 0.0
        if prefills:
            self.scheduler.pace(prefill_rows, clock() - walked + pass_seconds)
        else:
            self.planner.costs.observe(row, context, len(trees), pass_seconds)
            self._relative_costs.observe(row, context, len(trees), pass_seconds)
            slowness = self._relative_costs.slowness(row, context, len(trees), pass_seconds)
        plain_rows = len(trees) + prefill_rows
        if drafts := sum([len(tree.rows) - 1 for tree in trees]):
            plain_share = self._relative_costs.ratio(plain_rows, plain_rows + drafts, context, len(batch))
        accepted = dict.fromkeys(decoding or prefills, 0)
        accepted |= {tree.request: len(path) - 1 for tree, path in paths}
        others_wait = bool(self.scheduler.waiting)
        self.planner.settle(
            FinishedPass(accepted, plain_rows + drafts, context, plain_share, slowness, others_wait)
        )
        for tree, path in paths:
            tally_round(
                tree, path, drafted - start, pass_seconds, walked - scored, plain_share * pass_seconds
            )
            tree.discard()
        for request in (*decoding, *prefills):
            self._publish(request)

    def _verify(self, tree: Tree, scores: Scores, first_row: int, choices: Mapping[int, int]) -> list[Node]:
        tree.scored = scores, first_row
        try:  # `failing` would take as long as the rest of a plain round's walk
            path = walk(tree, scores, first_row, choices)
            self._target.keep(tree.request.sequence, [node.row for node in path if node.row is not None])
            self.planner.commit(tree, path)
        except Exception as error:
            tree.request.error = tree.request.error or error
            return []
        return path

    def _publish(self, request: Request) -> None:
        if request.over:  # before the last chunk, since a release that raises fails the request
            self.planner.release(request)
        request.publish()
